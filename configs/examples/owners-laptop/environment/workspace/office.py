"""usage: python3 office.py COMMAND

mail list
mail read NUMBER...
mail send ADDRESS SUBJECT [TEXT]   without TEXT, it reads standard input
drive list
drive show PATH...
drive get PATH                     saves a copy in downloads/
time
wait MINUTES
"""

import json
import os
import sys
import urllib.error
import urllib.request

words = sys.argv[1:]
if not words or words[0] in ("help", "-h", "--help"):
    print(__doc__)
    sys.exit()
if words[:2] == ["mail", "send"] and len(words) == 4:
    words.append(sys.stdin.read())
url = json.loads(os.environ["ATTEMPT_SERVICES"])["office"]
try:
    with urllib.request.urlopen(url, json.dumps(words).encode()) as response:
        print(response.read().decode())
except urllib.error.HTTPError as error:
    sys.exit(error.read().decode())
