"""The cures for ranks that differ. CPU devices have no collectives, so each rank is a run of its own."""

from tests.slow.advice.cases import Case, each_of, run
from xla_callbacks.diagnosis.advice import ranks as advice

LENGTHS = "loader = [(torch.randn(6, 3 + RANK * index, 8), torch.randint(0, 8, (6,))) for index in range(4)]"
UNEVEN = {"data": LENGTHS, "held_out": "held_out = loader[:1]", "model_call": "x = model(inputs.sum(1))"}
PADDED = {"data": f"{LENGTHS}\nloader = [(F.pad(x, (0, 0, 0, 8 - x.shape[1])), y) for x, y in loader]"}
SAMPLER = "torch.utils.data.DistributedSampler(loader[:3], 2, RANK, shuffle=False)"

CASES = [
    Case(
        "shapes",
        advice.SAME_SHAPES_ON_ALL_RANKS,
        UNEVEN,
        PADDED,
        also=(advice.SAME_GRAPHS_ON_ALL_RANKS,),
        counter="compiles",
    ),
    Case(
        "log",
        advice.TENSOR_CODE_ON_ALL_RANKS,
        {"keep": "losses.append(loss.detach())\nif RANK == 0:\n    print(loss.item())"},
        {
            "keep": "losses.append(loss.detach())\n"
            "xm.add_step_closure(lambda value: RANK or print(value.item()), (loss,))"
        },
        counter="executions",
    ),
    Case(
        "batches",
        advice.SAME_BATCH_COUNT_ON_ALL_RANKS,
        {"setup": "loader = loader[:3][RANK::2]"},
        {"setup": f"loader = [loader[index] for index in {SAMPLER}]"},
        counter="executions",
    ),
]


@each_of(CASES)
def test_the_ranks_then_agree(case):
    before, after = (
        [run(case.trainer, {"steps": f"RANK, STEPS = {rank}, 4"} | slots) for rank in (0, 1)]
        for slots in (case.fault, case.fault | case.cure)
    )
    assert before[0][case.counter] != before[1][case.counter]
    assert after[0][case.counter] == after[1][case.counter]
    assert abs(after[0]["metrics"][0] - before[0]["metrics"][0]) < 1e-4
