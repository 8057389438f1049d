# SoftCoT++ against plain self-consistency, at the same numbers of chains.
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
assistant: HuggingFaceTB/SmolLM2-135M-Instruct
num_chains: [1, 2, 3, 4]
data: demo
train: {max_steps: 40, eval_strategy: "no"}
eval: {max_new_tokens: 192, limit: 120, temperature: 0.7}
methods: [softcot, softcot++]
