# The starter's tasks with real models, through their makers' own agents.
# `--rehearse` runs all of it but the models, for $0 and with no key. For the real thing, export the key of
# each model that you keep: the command shows the worst-case cost, and asks before it spends.
name: frontier
tasks: [tasks]
setups: [standard, hinted]
caps: {turns: 30, time: 10m, dollars: 2}
budget: 20

providers:
  anthropic: {api: anthropic, api_key_env: ANTHROPIC_API_KEY}
  openai: {api: openai, api_key_env: OPENAI_API_KEY}
  moonshot: {api: openai, base_url: "https://api.moonshot.ai/v1", api_key_env: MOONSHOT_API_KEY}
  openrouter: {api: openai, base_url: "https://openrouter.ai/api/v1", api_key_env: OPENROUTER_API_KEY}

models:
  - {name: Claude Opus 5.5, provider: anthropic, model: claude-opus-5-5, agent: claude-code@2.1.292, effort: high}
  - {name: GPT-6.1 Sol, provider: openai, model: gpt-6.1-sol, agent: codex@0.162.1, effort: high}
  - {name: Kimi K2.5, provider: moonshot, model: kimi-k2.5, agent: kimi-code@2.1.0, effort: high}
  - {name: Qwen3 Coder, provider: openrouter, model: qwen/qwen3-coder, agent: qwen-code@0.24.4}
  - {name: Reference answer, agent: oracle}
  - {name: Empty answer, agent: nop}
