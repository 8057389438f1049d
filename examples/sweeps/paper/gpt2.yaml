# The paper's row for Coconut on GPT-2, with every weight tuned. Not run at full size.
backbone: openai-community/gpt2
data: [gsm8k, asdiv-aug, aqua]
train: {recipe: gold, num_train_epochs: 3, learning_rate: 1.0e-4, lora_rank: 0, select_by: last}
methods: [coconut]
published: published.csv
