"""The oracle for generation: `transformers`' model, asked one prompt and one token at a time, with no cache."""

import torch


def draw_prompts(lengths, start=0):
    """They all begin with the same `start` tokens."""
    generator = torch.Generator().manual_seed(0)
    common = torch.randint(9, 300, (start,), generator=generator).tolist()
    return [common + torch.randint(9, 300, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def greedy_answer(reference, prompt, max_new_tokens, stop_ids=()):
    ids = list(prompt)
    for _ in range(max_new_tokens):
        ids.append(int(reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        if ids[-1] in stop_ids:
            break
    return ids[len(prompt) :]


def assert_greedy_answers_match(engine, reference, **options):
    """With prompts of mixed lengths, apart and with a shared start, and answers that end at different times. They pass
    the tiny models' sliding windows, and LongRoPE's length."""
    reference.eval()
    for prompts in (draw_prompts([11, 1, 23, 4]), draw_prompts([3, 0, 9, 3], start=33)):
        stop_ids = greedy_answer(reference, prompts[0], 3)[-1:]
        expected = [greedy_answer(reference, prompt, 8, stop_ids) for prompt in prompts]
        assert engine.generate(prompts, 8, stop_ids=stop_ids, **options) == expected
