"""Push a trained projector to the Hub, after `hf auth login`.

python examples/push.py softcot-model user/softcot-smollm2
"""

import sys

from softcot_hf import SoftCoTForCausalLM

folder, repo_id = sys.argv[1:]
SoftCoTForCausalLM.from_pretrained(folder).push_to_hub(repo_id)
print(f'Load it with AutoModel.from_pretrained("{repo_id}", trust_remote_code=True)')
