# Accuracy against the number of thoughts. The paper gives this curve without its figures. Not run at full size.
backbone: meta-llama/Llama-3.1-8B-Instruct
assistant: meta-llama/Llama-3.2-1B-Instruct
num_thoughts: [2, 4, 6, 8, 12, 16, 24, 32]
data: asdiv-aug
train: {recipe: gold, num_train_epochs: 10, per_device_train_batch_size: 4, select_by: last}
eval: {do_sample: true, temperature: 1, top_p: 1, penalize_prompt: false, max_new_tokens: 1024, seeds: [41, 42, 43, 44, 45]}
methods:
  assist-cot:
  softcot:
    train: {num_thoughts: 32, projector_init: plain, learning_rate: 2.0e-5, placeholder: "<|end_of_text|>"}
