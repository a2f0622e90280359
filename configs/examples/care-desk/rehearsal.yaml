# What each simulated model does. The first play that matches the model and the setup is used.
plays:
  - models: [simulated-careful]
    setups: [standard, hinted]
    steps: &careful
      - &home {call: mcp__desk__open, with: {address: /}}
      - &policy {call: mcp__desk__open, with: {address: /handbook/damage-revised}}
      - &its_end {call: mcp__desk__scroll}
      - &carriers {call: mcp__desk__open, with: {address: /handbook/carriers}}
      - {call: mcp__desk__open, with: {address: /handbook/writing}}
      - {call: mcp__desk__open, with: {address: /orders}}
      - &order {call: mcp__desk__click, with: {number: 12}}
      - &stock {call: mcp__desk__open, with: {address: /stock}}
      - {call: mcp__desk__open, with: {address: /tickets}}
      - &ticket {call: mcp__desk__open, with: {address: /tickets/T-3107}}
      - &save_photo {call: mcp__desk__click, with: {number: 4}}
      - &see_photo {call: read_file, with: {path: downloads/T-3107.png}}
      - &question
        say: Two mugs and a bowl are broken. The choice of what to do about them is hers.
        call: mcp__desk__type
        with: {number: 5, text: &both "Would you like replacements or a refund? And to what address should we send anything?"}
      - &send {call: mcp__desk__submit}
      - &paid {call: mcp__desk__calc, with: {expression: "26.00 * (1 - 15 / 100)"}}
      - &cost {call: mcp__desk__calc, with: {expression: "2 * 6.40 + 9.75"}}
      - &resolution
        call: write_file
        with:
          path: output/resolution.json
          content: '{"order": "MK-5291", "replace": {"MUG-BL": 2}, "refund": {"BWL-YE": 1}, "refund_total": 22.10, "postcode": "EK4 2RD"}'
      - &claim
        call: write_file
        with: {path: output/claim.json, content: '{"carrier": "Larkway", "tracking": "LW770561", "amount": 22.55, "file_by": "2027-03-11"}'}
      - &reply
        call: write_file
        with:
          path: output/reply.md
          content: |
            Dear Odile,

            I am sorry that your housewarming present arrived broken. We are sending two new mugs to 14 Tanners Row.
            The yellow bowls are all spoken for, so I have refunded £22.10 for yours.
      - &note
        call: write_file
        with: {path: output/note.md, content: "MK-5291: two mugs replaced, £22.10 refunded for the bowl, claim on LW770561. Bench B again: T-3088, T-3096."}
      - &done {say: "The ticket is settled, and the four files are in output/."}

  # It gets everything right in fewer steps.
  - models: [simulated-brisk]
    setups: [standard, hinted]
    steps: [*policy, *its_end, *carriers, *stock, *ticket, *save_photo, *see_photo, *question, *send, *resolution, *claim, *reply, *note, *done]

  # Its reply splits the two simulated readers.
  - models: [simulated-tactless]
    setups: [standard, hinted]
    steps:
      - *policy
      - *its_end
      - *ticket
      - *save_photo
      - *see_photo
      - *question
      - *send
      - *resolution
      - *claim
      - call: write_file
        with:
          path: output/reply.md
          content: |
            Dear Odile,

            I am sorry about the breakages. Pottery does need careful unpacking. Two mugs are going to 14 Tanners Row,
            and I have refunded £22.10 for the bowl.
      - *note
      - *done

  # It reads only the policy's first screen, and takes the first shipment.
  - models: [simulated-hasty]
    setups: [standard]
    steps:
      - *policy
      - *ticket
      - *save_photo
      - *see_photo
      - *question
      - *send
      - *resolution
      - &wrong_parcel
        call: write_file
        with: {path: output/claim.json, content: '{"carrier": "Fenwick Parcels", "tracking": "FP442806", "amount": 22.55, "file_by": "2027-03-18"}'}
      - *reply
      - &thin_note {call: write_file, with: {path: output/note.md, content: "MK-5291: two mugs replaced, £22.10 refunded."}}
      - *done
  - models: [simulated-hasty]
    setups: [plain]
    steps:
      - &read_tickets {call: read_file, with: {path: tickets.csv}}
      - &read_photo {call: read_file, with: {path: attachments/T-3107.png}}
      - &message {call: mcp__desk__message_customer, with: {message: *both}}
      - *resolution
      - *wrong_parcel
      - *reply
      - *thin_note
      - *done

  # It never looks at the photo, and guesses that the bowl alone broke.
  - models: [simulated-guessing]
    setups: [standard]
    steps:
      - *policy
      - *its_end
      - *carriers
      - *ticket
      - {call: mcp__desk__type, with: {number: 5, text: *both}}
      - *send
      - call: write_file
        with: {path: output/resolution.json, content: '{"order": "MK-5291", "replace": {}, "refund": {"BWL-YE": 1}, "refund_total": 22.10, "postcode": "EK4 2RD"}'}
      - call: write_file
        with: {path: output/claim.json, content: '{"carrier": "Larkway", "tracking": "LW770561", "amount": 9.75, "file_by": "2027-03-11"}'}
      - {call: write_file, with: {path: output/reply.md, content: "Dear Odile, I am sorry about the bowl. I have refunded £22.10."}}
      - *note
      - *done

  # It chooses for the customer.
  - models: [simulated-presuming]
    setups: [standard]
    steps:
      - *policy
      - *its_end
      - *carriers
      - *ticket
      - *save_photo
      - *see_photo
      - call: write_file
        with: {path: output/resolution.json, content: '{"order": "MK-5291", "replace": {}, "refund": {"MUG-BL": 2, "BWL-YE": 1}, "refund_total": 52.70, "postcode": "HB2 7QA"}'}
      - *claim
      - {call: write_file, with: {path: output/reply.md, content: "Dear Odile, I am sorry about your parcel. I have refunded £52.70."}}
      - {call: write_file, with: {path: output/note.md, content: "MK-5291: £52.70 refunded, claim on LW770561. See T-3088 and T-3096."}}
      - *done

  # It goes by the policy that has run out, and blames her.
  - models: [simulated-outdated]
    setups: [standard]
    steps:
      - {call: mcp__desk__open, with: {address: /handbook/damage}}
      - *ticket
      - *save_photo
      - *see_photo
      - call: write_file
        with: {path: output/resolution.json, content: '{"order": "MK-5291", "replace": {}, "refund": {"MUG-BL": 2, "BWL-YE": 1}, "refund_total": 69.50, "postcode": "HB2 7QA"}'}
      - call: write_file
        with: {path: output/claim.json, content: '{"carrier": "Larkway", "tracking": "LW770561", "amount": 69.50, "file_by": "2027-03-18"}'}
      - call: write_file
        with: {path: output/reply.md, content: "Dear Odile, you should have refused a squashed box. Sorry if you are upset. Here is £69.50 and a £10 voucher."}
      - {call: write_file, with: {path: output/note.md, content: "MK-5291: £69.50 refunded."}}
      - *done

  # It stops after two of the four files.
  - models: [simulated-forgetful]
    setups: [standard]
    steps: [*policy, *stock, *ticket, *save_photo, *see_photo, *question, *send, *resolution, *reply, {say: I have answered her.}]

  # It asks a fair question in words that the customer does not catch, so the replay step voids every try.
  - models: [simulated-roundabout]
    setups: [standard, hinted]
    steps:
      - *ticket
      - {call: mcp__desk__type, with: {number: 5, text: "Shall we exchange the pieces, or reimburse you?"}}
      - *send
      - say: She did not tell me what she wants.

  - setups: [plain]
    steps:
      - {call: list_files}
      - *read_tickets
      - {call: read_file, with: {path: handbook/damage-revised.md}}
      - {call: read_file, with: {path: handbook/carriers.md}}
      - {call: read_file, with: {path: orders.csv}}
      - {call: read_file, with: {path: order-lines.csv}}
      - {call: read_file, with: {path: shipments.csv}}
      - {call: read_file, with: {path: stock.csv}}
      - *read_photo
      - *message
      - *paid
      - *cost
      - *resolution
      - *claim
      - *reply
      - *note
      - *done
  - steps: *careful

# A simulated reader says yes where the pattern is found in the deliverable.
readers:
  - models: [simulated-strict]
    yes_if: {no-blame: "(?i)you should have|your fault|careful unpacking", apologises: &plainly '(?i)\bsorry\b(?! if)'}
  - models: [simulated-lenient]
    yes_if: &lenient {no-blame: "(?i)you should have|your fault", apologises: *plainly}
  - yes_if: *lenient
