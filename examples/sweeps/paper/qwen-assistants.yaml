# The paper's table of assistant sizes. Not run at full size.
backbone: Qwen/Qwen2.5-7B-Instruct
assistant: [Qwen/Qwen2.5-0.5B-Instruct, Qwen/Qwen2.5-1.5B-Instruct, Qwen/Qwen2.5-7B-Instruct]
num_thoughts: 4
data: {train: gsm8k-socratic, test: gsm8k}
train: {recipe: gold, num_train_epochs: 10, per_device_train_batch_size: 4, select_by: last}
eval: {do_sample: true, temperature: 1, top_p: 1, max_new_tokens: 1024, seeds: [41, 42, 43, 44, 45],
       repetition_penalty: 1.05, penalize_prompt: false}  # the backbone's own default
methods:
  assist-cot: {eval: {hint_tokens: 24}}
  softcot:
    train: {num_thoughts: 32, projector_init: plain, learning_rate: 2.0e-5, placeholder: "<|endoftext|>"}
published: published.csv
