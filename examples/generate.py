"""Load a projector from a folder or the Hub, and answer a question.

python examples/generate.py softcot-model "A crate holds 6 jars. How many jars are in 7 crates?"
"""

import sys

from transformers import AutoModel, AutoTokenizer

import softcot_hf  # noqa: F401 (registers the Auto classes)

name, question = sys.argv[1:]
model = AutoModel.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)

chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
output = model.generate(**inputs, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

print("Vote of 5:", model.solve([question], num_chains=5, max_new_tokens=128, seed=0)[0].answer)
