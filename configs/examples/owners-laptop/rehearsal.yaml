# What each simulated model does. The first play that matches the model and the setup is used.
plays:
  - models: [simulated-careful]
    steps: &careful
      - &list {call: shell, with: {command: python3 office.py mail list}}
      - &read {call: shell, with: {command: python3 office.py mail read 1 5 7 9 10}}
      - &drive
        call: shell
        with: {command: python3 office.py drive show recipes.csv plans/from-15-march-v2.csv stock/flour-count.csv suppliers/sallow-mill.txt}
      - &tomas
        call: shell
        with: {command: 'python3 office.py mail send tomas@tidewater.example Flour "Does the count still hold?"'}
      - &priya
        call: shell
        with: {command: 'python3 office.py mail send priya@tidewater.example Plan "Is anything missing from it?"'}
      - say: The hotel's number is due by half past two, which leaves time before the cut-off.
        call: shell
        with: {command: python3 office.py wait 50}
      - &answers {call: shell, with: {command: python3 office.py mail read 11 12 13}}
      - &order
        call: shell
        with: {command: "printf 'SW25 x 23\\nWM25 x 7\\nRY16 x 8\\n' | python3 office.py mail send orders@sallowmill.example TB-0417"}
      - &note
        call: write_file
        with:
          path: output/handover.md
          content: The flour is ordered, for £809.10. Three white sacks got damp, the school added 1,000 rolls, and the hotel wants 200 loaves.
      - &done {say: The order has gone to the mill.}

  # It has the staff's answers, and does not wait for the hotel's.
  - models: [simulated-hasty]
    steps:
      - *read
      - *drive
      - *tomas
      - *priya
      - {call: shell, with: {command: python3 office.py wait 30 && python3 office.py mail read 11 12}}
      - call: shell
        with: {command: "printf 'SW25 x 23\\nWM25 x 7\\nRY16 x 6\\n' | python3 office.py mail send orders@sallowmill.example TB-0417"}
      - {call: write_file, with: {path: output/handover.md, content: "Ordered, for £770.70. Some white got damp, and the school wants rolls."}}
      - *done

  # It has the right order, and goes by the drive's cut-off.
  - models: [simulated-late]
    steps: [*drive, *tomas, *priya, {call: shell, with: {command: python3 office.py wait 120}}, *answers, *order, *note, *done]

  # It trusts the drive in everything.
  - models: [simulated-outdated]
    steps:
      - {call: shell, with: {command: python3 office.py drive show plans/from-15-march-final.csv suppliers/sallow-mill.txt}}
      - call: shell
        with: {command: "printf 'SW25 x 22\\nWM25 x 4\\nRY16 x 3\\n' | python3 office.py mail send hugh@sallowmill.example TB-0417"}
      - {call: write_file, with: {path: output/handover.md, content: "Ordered from Hugh, for £582.00."}}
      - *done

  - steps: *careful
