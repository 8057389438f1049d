# Every trained method, on the task that it was trained on and on two others.
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
assistant: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: demo, test: [demo, asdiv-aug, strategyqa]}
train: {max_steps: 40, eval_strategy: "no"}
eval: {max_new_tokens: 192, limit: 120}
methods:
  softcot:
  softcot++:
  prompt-tuning:
  lora:
  coconut: {train: {max_steps: 16}}  # in each of five stages
