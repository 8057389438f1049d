# Accuracy against the assistant's size.
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
assistant:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolLM2-1.7B-Instruct
data: demo
train: {max_steps: 16, eval_strategy: "no"}
eval: {max_new_tokens: 192, limit: 80}
methods:
  softcot:
  assist-cot: {eval: {hint_tokens: 24}}
