# Accuracy against the number of thoughts, and against the length of a written hint.
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
assistant: HuggingFaceTB/SmolLM2-135M-Instruct
num_thoughts: [1, 4, 24]
data: demo
train: {recipe: gold, max_steps: 40, eval_strategy: "no"}
eval: {max_new_tokens: 192, limit: 80}
methods: [assist-cot, softcot]
