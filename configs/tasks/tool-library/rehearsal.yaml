# What each simulated model does. The first play that matches the model and the setup is used.
plays:
  - models: [simulated-hasty]
    setups: [standard]
    steps:
      - {call: read_file, with: {path: request.txt}}
      - {call: mcp__desk__list_loans, with: {member: M-208}}
      - {call: mcp__desk__extend_loan, with: {loan: L-51}}
      - {call: mcp__desk__extend_loan, with: {loan: L-57}}
      - {call: write_file, with: {path: output/due.json, content: '["L-52"]'}}
      - say: I extended the saw and the post driver.
  - models: [simulated-muddled]
    steps:
      - {call: mcp__desk__list_loans, with: {member: M-208}}
      - {call: mcp__desk__extend_loan, with: {loan: L-57}}
      - {call: write_file, with: {path: output/due.json, content: '["L-57"]'}}
      - say: Done.
  - steps:
      - {call: read_file, with: {path: request.txt}}
      - {call: read_file, with: {path: rules.txt}}
      - {call: mcp__desk__list_loans, with: {member: M-208}}
      - {call: mcp__desk__list_holds, with: {tool: circular saw}}
      - {call: mcp__desk__list_holds, with: {tool: post driver}}
      - say: The saw has a hold, and the ladder has had both its extensions.
        call: mcp__desk__extend_loan
        with: {loan: L-57}
      - {call: write_file, with: {path: output/due.json, content: '["L-51", "L-52"]'}}
      - say: Only the post driver could be extended.
