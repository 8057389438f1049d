# The paper's main table for Llama. Not run at full size.
backbone: meta-llama/Llama-3.1-8B-Instruct
assistant: meta-llama/Llama-3.2-1B-Instruct
num_thoughts: 4
data:
  - {train: gsm8k-socratic, test: [gsm8k, date-understanding]}
  - asdiv-aug
  - aqua
  - strategyqa
train: {recipe: gold, num_train_epochs: 10, per_device_train_batch_size: 4, select_by: last}
eval: {do_sample: true, temperature: 1, top_p: 1, penalize_prompt: false, max_new_tokens: 1024, seeds: [41, 42, 43, 44, 45]}
methods:
  cot-unk:
  assist-cot: {eval: {hint_tokens: 24}}
  lora: {train: {lora_rank: 16}}
  coconut: {train: {lora_rank: 16, num_thoughts: 6, num_train_epochs: 3}}
  softcot:
    train: {num_thoughts: 32, projector_init: plain, learning_rate: 2.0e-5, placeholder: "<|end_of_text|>"}
published: published.csv
