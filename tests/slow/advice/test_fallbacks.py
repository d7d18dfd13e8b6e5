"""What we offer in place of an op that runs on the host stays on the device, and gives the same losses."""

from tests.slow.advice.cases import Case, each_of, follow
from xla_callbacks.diagnosis.advice import fallbacks as advice


def op(name, entry, before, after, **slots):
    return Case(name, entry, {"steps": "STEPS = 6", "forward": before, **slots}, {"forward": after})


def resize(name, call):
    matrix = '`resize(torch.eye(old)[None, None], (new, old))[0, 0].to("xla")`'
    setup = f"resize = lambda x, size: {call}"
    fault = {"steps": "STEPS = 6", "setup": setup, "forward": "y = resize(x[None, None], (5, 11))"}
    cure = {
        "setup": f"{setup}\nrows, columns = ({matrix} for old, new in [(6, 5), (8, 11)])",
        "forward": "x = x[None, None]\ny = `rows @ x @ columns.T`",
    }
    return Case(name, advice.RESIZE_WITH_MATRICES, fault, cure)


STRETCH = "resize = lambda x: F.interpolate(x, scale_factor=2)"
BOUNDARIES = 'boundaries = torch.tensor([0, 3, 5]).to("xla")'
ENCODER = (
    "layer = torch.nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)\n"
    'encoder = torch.nn.TransformerEncoder(layer, 1{}).to("xla").eval().requires_grad_(False)\n'
    'padding = (torch.arange(2) > torch.arange(6)[:, None]).to("xla")'
)
CASES = [
    op(
        "mean_of_a_selection",
        advice.MASK_IN_PLACE_OF_SELECTION,
        "y = x[x > 0].mean()",
        "mask = x > 0\ny = `(x * mask).sum() / mask.sum()`",
    ),
    op(
        "mean_of_some_rows",
        advice.MASK_IN_PLACE_OF_SELECTION,
        "y = x[labels >= labels[0]].mean()",
        "mask = labels >= labels[0]\n`mask = mask[:, None].expand_as(x)`\ny = `(x * mask).sum() / mask.sum()`",
    ),
    op(
        "assignment_by_mask",
        advice.MASK_IN_PLACE_OF_SELECTION,
        "y = x.clone()\ny[labels > 3] = model.bias",
        "mask, new = (labels > 3)[:, None], model.bias\ny = `torch.where(mask, new, x)`",
    ),
    op(
        "unique_by_counting",
        advice.SORT_IN_PLACE_OF_UNIQUE,
        "y = x / len(labels.unique())",
        "scores, x, n = x, labels, 8\ny = scores / (`F.one_hot(x.flatten(), n).sum(0)` > 0).sum()",
    ),
    op(
        "unique_by_sorting",
        advice.SORT_IN_PLACE_OF_UNIQUE,
        "y = x / len(labels.unique())",
        "scores, x = x, labels\ny = scores / (1 + (`x.flatten().sort().values.diff() != 0`).sum())",
    ),
    op(
        "bincount",
        advice.COUNT_INTO_FIXED_SIZE,
        "y = x * labels.bincount(minlength=8)",
        "scores, x, n = x, labels, 8\ny = scores * `x.new_zeros(n).scatter_add(0, x, torch.ones_like(x))`",
    ),
    op("glu", advice.WRITE_OUT_GLU, "y = F.glu(x)", "dim = -1\n`a, b = x.chunk(2, dim)`\ny = `a * b.sigmoid()`"),
    resize("bicubic", 'F.interpolate(x, size, mode="bicubic")'),
    resize("antialias", 'F.interpolate(x, size, mode="bilinear", antialias=True)'),
    resize("adaptive_pool", "F.adaptive_avg_pool2d(x, size)"),
    Case(
        "resize_in_one_dimension",
        advice.RESIZE_WITH_A_MATRIX,
        {"steps": "STEPS = 6", "setup": STRETCH, "forward": "y = resize(x[None])"},
        {
            "setup": f'{STRETCH}\nold = 8\nmatrix = `resize(torch.eye(old)[None])[0].to("xla")`',
            "forward": "x = x[None]\ny = `x @ matrix`",
        },
    ),
    Case(
        "unfold",
        advice.UNFOLD_BY_CONVOLUTION,
        {"steps": "STEPS = 6", "forward": "y = F.unfold(x.view(1, 2, 6, 4), 2, padding=1, stride=2).cumsum(1)"},
        {
            "setup": 'c, k, stride, padding = 2, 2, 2, 1\n`kernel = torch.eye(c * k * k).view(-1, c, k, k).to("xla")`',
            "forward": "x = x.view(1, 2, 6, 4)\n"
            "y = `F.conv2d(x, kernel, stride=stride, padding=padding).flatten(2)`.cumsum(1)",
        },
    ),
    op(
        "weight_norm",
        advice.WRITE_OUT_WEIGHT_NORM,
        "y = x @ torch._weight_norm(model.weight, model.bias[:, None], 0)",
        "v, g, dims = model.weight, model.bias[:, None], 1\n"
        "y = x @ (`v * (g / v.square().sum(dims, keepdim=True).sqrt())`)",
    ),
    op(
        "median",
        advice.MEDIAN_BY_SORTING,
        "y = x.median(1).values + x.median()",
        "median = lambda x, dim: `x.sort(dim).values.select(dim, (x.shape[dim] - 1) // 2)`\n"
        "y = median(x, 1) + median(`x.flatten()`, 0)",
    ),
    op(
        "histc",
        advice.HISTOGRAM_BY_COMPARING,
        "y = x * torch.histc(x.detach(), 8, -1, 1) / 8",
        "scores, x, low, high, bins = x, x.detach(), -1, 1, 8\n"
        "`index = ((x - low) / (high - low) * bins).long().clamp(0, bins - 1).flatten()`\n"
        "y = scores * `x.new_zeros(bins).scatter_add(0, index, ((x >= low) & (x <= high)).flatten().to(x.dtype))` / 8",
    ),
    op(
        "bucketize",
        advice.BUCKETS_BY_COMPARING,
        "y = x.T * (torch.bucketize(labels, boundaries) - torch.searchsorted(boundaries, labels, right=True) / 2)",
        "scores, x = x, labels\n"
        "y = scores.T * (`(x[..., None] > boundaries).sum(-1)` - (x[..., None] `>=` boundaries).sum(-1) / 2)",
        setup=BOUNDARIES,
    ),
    op(
        "isin",
        advice.ISIN_BY_COMPARING,
        "y = x.T * torch.isin(labels, boundaries)",
        "scores, x, values = x, labels, boundaries\ny = scores.T * `(x[..., None] == values.flatten()).any(-1)`",
        setup=BOUNDARIES,
    ),
    op(
        "cdist",
        advice.DISTANCES_BY_NORM,
        "y = (torch.cdist(x, inputs) + torch.cdist(x, inputs, p=1)) / 9",
        'a, b, p = x, inputs, 1\ny = torch.cdist(a, b, `compute_mode="use_mm_for_euclid_dist"`)\n'
        "y = (y + `(a[..., :, None, :] - b[..., None, :, :]).norm(p, dim=-1)`) / 9",
    ),
    op(
        "huber_loss",
        advice.HUBER_BY_SMOOTH_L1,
        "y = F.huber_loss(x, inputs, delta=0.7)",
        "target, delta = inputs, 0.7\ny = `delta * F.smooth_l1_loss(x, target, beta=delta)`",
    ),
    op(
        "nanmean",
        advice.SKIP_NANS_BY_MASK,
        "y = (x + inputs.log()).nanmean()",
        "x = x + inputs.log()\ny = `torch.where(x.isnan(), 0, x).sum()` / `(~x.isnan()).sum()`",
    ),
    op("cummin", advice.CUMMIN_BY_CUMMAX, "y = x.cummin(1).values", "dim = 1\ny = `-(-x).cummax(dim).values`"),
    op(
        "logaddexp",
        advice.LOGADDEXP_BY_LOGSUMEXP,
        "y = torch.logaddexp(x, inputs[0])",
        "a, b = x, inputs[0]\ny = `torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0)`",
    ),
    Case(
        "nested_tensors",
        advice.NO_NESTED_TENSORS,
        {
            "steps": "STEPS = 6",
            "setup": ENCODER.format(""),
            "forward": "y = x * encoder(inputs.view(6, 2, 4), src_key_padding_mask=padding).flatten(1)",
        },
        {"setup": ENCODER.format(", `enable_nested_tensor=False`")},
    ),
]


@each_of(CASES)
def test_the_replacement_runs_on_the_device(case):
    _, _, after = follow(case)
    assert after["fallbacks"] == 0
