# A whole study of the care desk. It needs no key and no network: its models are simulated, and play the
# scripts in the task's rehearsal.yaml, so each repeat scores alike. All else is real.
name: study
tasks: [examples/care-desk]
setups: [standard]
repeats: 3
setup_repeats: {plain: 1}  # the same records as plain files
caps: {turns: 60, time: 10m, dollars: 2}

providers:
  rehearsal-messages: {api: anthropic, rehearsal: true}
  rehearsal-responses: {api: openai, wire: responses, rehearsal: true}
  rehearsal-chat: {api: openai, wire: chat, rehearsal: true}

readers:
  models:
    - {name: Strict, provider: rehearsal-messages, model: simulated-strict}
    - {name: Lenient, provider: rehearsal-chat, model: simulated-lenient}

models:
  - {name: Careful, provider: rehearsal-messages, model: simulated-careful, setups: [standard, plain]}
  - {name: Brisk, provider: rehearsal-responses, model: simulated-brisk}
  - {name: Tactless, provider: rehearsal-chat, model: simulated-tactless}
  - {name: Hasty, provider: rehearsal-messages, model: simulated-hasty, setups: [standard, plain]}
  - {name: Guessing, provider: rehearsal-responses, model: simulated-guessing}
  - {name: Presuming, provider: rehearsal-chat, model: simulated-presuming}
  - {name: Outdated, provider: rehearsal-messages, model: simulated-outdated}
  - {name: Forgetful, provider: rehearsal-responses, model: simulated-forgetful}
