"""Each model that is padded without a trial gives the same loss and gradients, in plain PyTorch on the host."""

from tests.xla.harness import fresh

HEADS = {
    "ForSequenceClassification": ("SequenceClassification", "row"),
    "ForTokenClassification": ("TokenClassification", "token"),
    "ForMaskedLM": ("MaskedLM", "token"),
    "ForCausalLM": ("CausalLM", "token"),
    "ForConditionalGeneration": ("Seq2SeqLM", "decoder"),
}


def largest_gaps():
    import torch
    import transformers

    from tests.xla.repair import jobs
    from xla_callbacks import static_shapes
    from xla_callbacks.repair import models

    def learnt(model, batch):
        loss = model(**batch).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return torch.cat([loss.view(1), *(each.flatten() for each in gradients if each is not None)])

    gaps = {}
    for model_type in models._HEADS:
        for head, labels in (HEADS[name] for name in models._HEADS[model_type] if name in HEADS):
            if (model_type, head) == ("opt", "TokenClassification"):  # there is none
                continue
            model = jobs.model_of(model_type, head)
            assert models.is_known(model), (model_type, head)
            for side in ("right", "left") if labels == "row" and model_type in models.ROTARY_DECODERS else ("right",):
                words, rows = jobs.tokenizer(side), jobs.rows(3, labels, longest=30)
                collate = {
                    "row": transformers.DataCollatorWithPadding(words),
                    "token": transformers.DataCollatorForTokenClassification(words),
                    "decoder": transformers.DataCollatorForSeq2Seq(words, model),
                }[labels]
                batch = static_shapes(collate, model=model, batch_size=4, lengths=[500])(rows)
                assert batch["input_ids"].shape == (4, models.longest_position(model) or 500)
                bare = learnt(model, collate(rows))
                gaps[model_type, head, side] = ((learnt(model, batch) - bare).abs().max() / bare.abs().max()).item()
    return gaps


def test_padding_to_the_longest_position_and_adding_a_row_change_nothing():
    outcome = fresh(largest_gaps)
    assert len(outcome.value) > 50 and outcome.warnings == []
    assert {name: gap for name, gap in outcome.value.items() if not gap < 1e-5} == {}
