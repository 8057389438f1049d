# Every trained method, on the task that it was trained on and on another.
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
assistant: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: demo, test: [demo, asdiv-aug]}
train: {max_steps: 40, eval_strategy: "no"}
eval: {max_new_tokens: 192, limit: 80}
methods:
  softcot:
  softcot++:
  prompt-tuning:
  lora: {train: {learning_rate: 5.0e-4}}  # in so short a run, 1e-4 left a far higher held-out loss
  coconut: {train: {learning_rate: 5.0e-4, max_steps: 12}}  # in each of five stages
