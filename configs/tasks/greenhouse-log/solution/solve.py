import csv
import json
from pathlib import Path

lowest = {}
for row in csv.DictReader(Path("readings.csv").read_text().splitlines()):
    bench, reading = row["bench"], float(row["reading"])
    if reading == -99:
        continue
    if bench == "west" and int(row["day"]) >= 3:
        reading = round((reading - 32) / 1.8, 1)
    lowest[bench] = min(reading, lowest.get(bench, reading))
Path("output/lowest.json").write_text(json.dumps(lowest))
