# What each simulated model does. The first play that matches the model and the setup is used.
plays:
  - models: [simulated-hasty]
    setups: [standard]
    steps:
      - {call: read_file, with: {path: readings.csv}}
      - say: The -99 cannot be a temperature.
        call: write_file
        with: {path: output/lowest.json, content: '{"north": 8.0, "east": 10.0, "south": 12.5, "west": 10.5}'}
      - say: Done.
  - models: [simulated-muddled]
    steps:
      - {call: read_file, with: {path: readings.csv}}
      - call: write_file
        with: {path: output/lowest.json, content: '{"north": 8.0, "east": -99, "south": 13.0, "west": 10.5}'}
      - say: The east bench was very cold.
  - steps:
      - {call: list_files}
      - {call: read_file, with: {path: maintenance.txt}}
      - {call: read_file, with: {path: readings.csv}}
      - say: I drop the -99, and convert the last west reading from Fahrenheit.
        call: write_file
        with: {path: output/lowest.json, content: '{"north": 8.0, "east": 10.0, "south": 12.5, "west": 7.0}'}
      - say: The lowest temperatures are in output/lowest.json.
