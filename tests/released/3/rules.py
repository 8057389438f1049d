def odd(completions):
    return [len(text) % 2 for text in completions]
