# The starter's tasks with real models. Export ANTHROPIC_API_KEY and OPENAI_API_KEY first.
# The command shows the worst-case cost, and asks before it spends.
name: frontier
tasks: [tasks]
setups: [standard, hinted]
caps: {turns: 30, time: 10m, dollars: 1}
budget: 10

providers:
  anthropic: {api: anthropic, api_key_env: ANTHROPIC_API_KEY}
  openai: {api: openai, api_key_env: OPENAI_API_KEY}

models:
  - {name: Claude Opus 5.5, provider: anthropic, model: claude-opus-5-5, effort: high}
  - {name: Claude Sonnet 5.5, provider: anthropic, model: claude-sonnet-5-5, effort: high}
  - {name: GPT-6.1 Sol, provider: openai, model: gpt-6.1-sol, effort: high}
  - {name: Reference answer, agent: oracle}
  - {name: Empty answer, agent: nop}
