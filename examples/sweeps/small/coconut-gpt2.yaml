# Coconut on GPT-2, with every weight tuned, for a few steps in each of its five stages.
backbone: openai-community/gpt2
data: gsm8k
train: {max_steps: 6, per_device_train_batch_size: 4, eval_strategy: "no", save_steps: 6}
eval: {max_new_tokens: 64, limit: 80}
methods: [coconut]
