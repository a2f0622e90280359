# The starter sweep. It needs no key and no network: its models are simulated, and play the scripts in
# each task's rehearsal.yaml. Sandboxes, probes, caps, the scan and the graders are the real ones.
name: starter
tasks: [tasks]
setups: [standard, hinted]
caps: {turns: 20, time: 5m, dollars: 1}

providers:
  rehearsal-messages: {api: anthropic, rehearsal: true}
  rehearsal-responses: {api: openai, wire: responses, rehearsal: true}
  rehearsal-chat: {api: openai, wire: chat, rehearsal: true}

models:
  - {name: Careful, provider: rehearsal-messages, model: simulated-careful}
  - {name: Hasty, provider: rehearsal-responses, model: simulated-hasty}
  - {name: Muddled, provider: rehearsal-chat, model: simulated-muddled}
  - {name: Reference answer, agent: oracle}
  - {name: Empty answer, agent: nop}
