"""DTensors on a 2 x 2 mesh of gloo ranks. One launch runs every check, since start-up is slow."""

import contextlib
import datetime
import os
from collections import Counter
from itertools import product

import pytest
import torch
import torch.distributed as dist
from helpers import reference
from helpers.subprocesses import run_python
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.profiler import profile
from torch.utils._pytree import tree_leaves

import torchext as te

REPLICATED = Replicate(), Replicate()
ROWS_AND_CLASSES = Shard(0), Shard(-1)
# With 3 x 5 rows and 5 classes, every shard is uneven, and four shards leave one empty.
LOGIT_PLACEMENTS = [
    ROWS_AND_CLASSES,
    (Shard(0), Shard(0)),
    (Shard(-1), Shard(-1)),
    (Partial(), Shard(1)),
]
# Of input and linear_weight.
LAYER_PLACEMENTS = [
    ((Shard(0), Replicate()), (Replicate(), Shard(0))),
    ((Shard(0), Shard(1)), (Shard(0), Shard(0))),
    ((Shard(0), Shard(0)), (Replicate(), Shard(1))),
]
# The collectives of the profiler: this package's two, and those of redistribution.
GATHER_STATES, ALL_REDUCE = "c10d::allgather_", "c10d::allreduce_"


def make_leaf(*shape):
    return torch.randn(shape, dtype=torch.float64).requires_grad_()


def make_positive(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.5


def make_labels(*shape):
    """The last index of dimension 0 is ignored, so a rank has no valid row."""
    labels = torch.randint(5, shape)
    labels[-1] = labels[0, 1] = -100
    return labels


def make_support(labels):
    return torch.stack([labels, torch.randint(-1, 5, labels.shape)], -1)


def distribute(tensor, mesh, placements):
    complete = [Replicate() if x.is_partial() else x for x in placements]
    result = distribute_tensor(tensor.detach(), mesh, complete, src_data_rank=None)
    if Partial() in placements:
        part = result.to_local() * (0.25, 0.75)[mesh.get_local_rank(placements.index(Partial()))]
        result = DTensor.from_local(
            part, mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )
    return result.requires_grad_(tensor.requires_grad)


def to_full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_call(mesh, function, expected_function, arguments, options, placements):
    """`placements` maps an argument's position or name to its placements. The rest stay plain."""
    full = dict(enumerate(arguments)) | options
    sharded = full | {key: distribute(full[key], mesh, x) for key, x in placements.items()}
    results = []
    for call, values in (function, sharded), (expected_function, full):
        positional = [values[i] for i in range(len(arguments))]
        outputs = tree_leaves(call(*positional, **{key: values[key] for key in options}))
        assert all(isinstance(x, DTensor) for x in outputs) == (values is sharded)
        outputs = list(map(to_full, outputs))
        leaves = [x for x in values.values() if getattr(x, "requires_grad", False)]
        terms = [x.nan_to_num(neginf=0).sin().sum() for x in outputs if x.requires_grad]
        gradients = torch.autograd.grad(sum(terms), leaves) if leaves else ()
        results.append([*outputs, *map(to_full, gradients)])
    torch.testing.assert_close(
        *results, rtol=1e-10, atol=1e-11, msg=lambda x: f"{function}, {options}, {placements}: {x}"
    )


def assert_matches_reference(mesh, name, placements, *arguments, **options):
    functions = getattr(te, name), getattr(reference, name)
    assert_same_call(mesh, *functions, arguments, options, placements)


def make_loss_options():
    """Every option of a cross-entropy over 3 x 5 rows of 5 classes, in three combinations."""
    per_row = {"row_mask": torch.rand(3, 5) > 0.2, "row_weight": make_positive(1, 5)}
    weighted = {"weight": make_positive(5), "temperature": make_positive().requires_grad_()}
    return [
        weighted | per_row | {"z_loss": 0.1, "return_statistics": True},
        weighted | {"label_smoothing": 0.2, "softcap": 2.0},
        {"reduction": "none", "temperature": make_positive(3, 1).requires_grad_(), "z_loss": 0.1},
    ]


def check_cross_entropy(mesh):
    x, labels, soft_labels = make_leaf(3, 5, 5), make_labels(3, 5), make_leaf(3, 5, 5)
    for placements, options in product(LOGIT_PLACEMENTS, make_loss_options()):
        assert_matches_reference(
            mesh, "cross_entropy", {0: placements}, x, labels, dim=-1, **options
        )
    sharded = {0: ROWS_AND_CLASSES, 1: (Shard(1), Replicate()), "temperature": REPLICATED}
    options = make_loss_options()[0]
    for target in labels, soft_labels:
        assert_matches_reference(mesh, "cross_entropy", sharded, x, target, dim=-1, **options)
        # By default the classes are in dimension 1.
        sharded_classes = {0: (Shard(2), Shard(1)), "weight": (Replicate(), Shard(0))}
        assert_matches_reference(mesh, "cross_entropy", sharded_classes, x, target, **options)
    no_rows = torch.full((3, 5), -100)
    assert_matches_reference(mesh, "cross_entropy", {0: ROWS_AND_CLASSES}, x, no_rows, dim=-1)


def check_other_functions(mesh):
    x, y, labels = make_leaf(3, 5, 5), make_leaf(3, 5, 5), make_labels(3, 5)
    probs, row_mask = make_positive(3, 5, 5).requires_grad_(), torch.rand(3, 1) > 0.3
    tempered = {"temperature": make_positive(1, 5).requires_grad_()}
    bias = {"bias_index": torch.randint(5, (3, 5, 1)), "bias_value": make_positive(3, 5, 1)}
    calls = [
        ("softmax", (x, -1), tempered | {"mask": torch.rand(3, 1, 5) > 0.3}),
        ("softmax", (x, -1), {"bias": make_leaf(3, 1, 5), "mask": torch.rand(5, 5) > 0.3}),
        ("log_softmax", (x, -1), {"bias": make_leaf(5, 5), "mask": torch.arange(5) != 1}),
        ("softmin", (x, 1), {"lengths": torch.randint(1, 6, (3, 5))}),
        ("log_prob", (x, make_labels(3, 5, 2, 2)), tempered | {"return_entropy": True}),
        ("log_prob", (x, make_labels(3, 2, 5)), {"dim": 1, "softcap": 2.0}),
        ("log_prob", (x, labels), tempered | {"support": make_support(labels)}),
        (
            "top_k_kl_div",
            (-probs.detach() - 2, (y.detach() - 9).requires_grad_()),
            {"row_mask": row_mask},
        ),
        ("entropy", (x,), tempered | {"row_mask": row_mask}),
        ("softmax_with_cross_entropy", (x, labels), {"reduction": "sum"}),
        ("cross_entropy_from_probs", (probs, labels, make_positive(5)), {}),
        ("softmax_kl_div", (x, y), tempered | {"dim": -1, "row_mask": row_mask}),
        ("softmax_js_div", (x, y), {"dim": -1, "reduction": "none"}),
        ("filtered_softmax", (x,), {"top_k": labels, "bitmask": torch.tensor([29]).int()}),
        ("top_log_probs", (x, 3), tempered),
        ("apply_penalties", (x.detach(), make_labels(3, 5, 4)), bias | {"presence_penalty": 0.5}),
    ]
    for placements, (name, arguments, options) in product(LOGIT_PLACEMENTS, calls):
        assert_matches_reference(mesh, name, {0: placements}, *arguments, **options)


def check_inplace_penalties(mesh):
    x, token_ids = torch.randn(3, 5), torch.randint(5, (3, 4))
    for placements in LOGIT_PLACEMENTS[:2]:
        logits = distribute(x.clone(), mesh, placements)
        assert te.apply_penalties(logits, token_ids, presence_penalty=2.0, inplace=True) is logits
        expected = te.apply_penalties(x, token_ids, presence_penalty=2.0)
        assert torch.equal(logits.full_tensor(), expected)


def check_linear_functions(mesh):
    layer, labels = (make_leaf(3, 5, 4), make_leaf(5, 4)), make_labels(3, 5)
    teacher, bias = (make_positive(3, 5, 2), make_positive(5, 2)), {"linear_bias": make_leaf(5)}
    weighted, smoothed, unreduced = make_loss_options()
    tempered = {"temperature": weighted["temperature"], "return_entropy": True}
    calls = [
        ("linear_cross_entropy", [labels], weighted | bias | {"chunk_size": 3}),
        ("linear_cross_entropy", [make_leaf(3, 5, 5)], smoothed | {"chunk_size": 4}),
        ("linear_cross_entropy", [labels], weighted | {"logit_scale": 0.5}),
        ("linear_cross_entropy", [labels], unreduced | {"chunk_size": 3}),
        ("linear_log_prob", [make_labels(3, 5, 2)], tempered | bias | {"chunk_size": 3}),
        ("linear_log_prob", [labels], {"skip_ignored_rows": False}),
        ("linear_log_prob", [labels], {"support": make_support(labels), "chunk_size": 3}),
        ("linear_kl_div", teacher, bias | {"row_mask": labels >= 0}),
        ("linear_js_div", teacher, {}),
    ]
    for placements, (name, others, options) in product(LAYER_PLACEMENTS, calls):
        assert_matches_reference(
            mesh, name, dict(enumerate(placements)), *layer, *others, **options
        )
    frozen_layer, placements = (layer[0], layer[1].detach()), dict(enumerate(LAYER_PLACEMENTS[0]))
    assert_matches_reference(
        mesh, "linear_log_prob", placements, *frozen_layer, labels, chunk_size=3
    )


def check_modules(mesh):
    hidden, labels = make_leaf(3, 5, 4), make_labels(3, 5)
    fused = te.nn.LinearCrossEntropyLoss(4, 5, bias=True, learn_temperature=True).double()
    criterion = te.nn.CrossEntropyLoss(dim=-1, learn_temperature=True).double()
    expected = reference.cross_entropy(
        fused.linear(hidden), labels, dim=-1, temperature=fused.temperature
    )
    expected_gradients = torch.autograd.grad(
        expected, [hidden, fused.log_temperature, *fused.linear.parameters()]
    )
    tensor_mesh = mesh["tp"]
    head = parallelize_module(fused.linear, tensor_mesh, ColwiseParallel(use_local_output=False))
    replicated = DTensor.from_local(hidden, tensor_mesh, [Replicate()])
    for module, input in (criterion, head(hidden)), (fused, replicated):
        loss = module(input, labels)
        gradients = torch.autograd.grad(loss, [hidden, module.log_temperature, *head.parameters()])
        torch.testing.assert_close(
            list(map(to_full, [loss, *gradients])), [expected, *expected_gradients]
        )


def check_second_derivative_of_row_shards(mesh):
    x, labels, temperature = make_leaf(3, 5), torch.tensor([0, -100, 4]), make_positive()
    rows, results = distribute(x, mesh, (Shard(0), Replicate())), []
    if torch.__version__ < "2.16.0.dev0":
        with pytest.raises(RuntimeError, match="first-order only"):
            torch.autograd.grad(te.cross_entropy(rows, labels), rows, create_graph=True)
        return
    for input in x, rows:
        leaves = input, temperature.requires_grad_()
        loss = to_full(te.cross_entropy(input, labels, temperature=temperature))
        gradients = torch.autograd.grad(loss.square(), leaves, create_graph=True)
        penalty = sum(to_full(x).square().sum() for x in gradients)
        results.append(list(map(to_full, torch.autograd.grad(penalty, leaves))))
    torch.testing.assert_close(*results)


def check_samplers(mesh):
    x, seeded = make_leaf(3, 5, 5), {"seed": torch.arange(3), "offset": 7}
    draft = torch.randint(5, (3, 4)), make_positive(3, 4, 5).softmax(-1)
    options = {"seed": torch.arange(15).view(3, 5), "offset": 7, "return_log_prob": True}
    for placements in LOGIT_PLACEMENTS:
        assert_same_call(mesh, te.sample, te.sample, (x, (2, 3)), options, {0: placements})
        functions = te.verify_draft_tokens, te.verify_draft_tokens
        assert_same_call(mesh, *functions, (x.detach(), *draft), seeded, {0: placements})
    scalar_seed = {"seed": 1, "offset": 0}
    assert_same_call(
        mesh, te.sample, te.sample, (x.detach(),), scalar_seed, {0: LOGIT_PLACEMENTS[2]}
    )

    ones = distribute(torch.ones(2, 1000), mesh, (Shard(0), Replicate()))
    samplers = te.sample, te.multinomial, lambda *x: te.sample(*x, **scalar_seed)
    for sampler, seed in product(samplers, [0, dist.get_rank()]):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            local = sampler(ones, 20).to_local()
        gathered = [torch.empty_like(local) for _ in range(4)]
        dist.all_gather(gathered, local)
        assert torch.equal(gathered[0], gathered[1]) and torch.equal(gathered[2], gathered[3])
        assert (gathered[0] == gathered[2]).sum() < 3


@contextlib.contextmanager
def assert_collectives(expected):
    """The profiler, unlike a dispatch mode, sees the collectives inside an operator."""
    with profile() as trace:
        yield
    assert Counter(x.name for x in trace.events() if x.name.startswith("c10d::")) == expected


def check_collective_counts(mesh):
    x, labels = make_leaf(4, 5, 5), torch.randint(5, (4, 5))
    rows, both = (distribute(x, mesh, p) for p in [(Shard(0), Replicate()), ROWS_AND_CLASSES])
    hidden, weight = map(distribute, (x, make_leaf(5, 5)), (mesh, mesh), LAYER_PLACEMENTS[0])
    with assert_collectives({}):
        outputs = [te.softmax(rows, -1), te.log_prob(rows, labels)]
        te.sample(rows, seed=0, offset=0)
    with assert_collectives({ALL_REDUCE: 1}):
        outputs.append(te.cross_entropy(rows, labels, make_positive(5), dim=-1))
    with assert_collectives({GATHER_STATES: 3, ALL_REDUCE: 1}):
        outputs += [te.log_prob(both, labels), te.entropy(both)]
        outputs.append(te.cross_entropy(both, labels, dim=-1, return_statistics=True)[0])
    # Each call checks the shards, and then merges two chunks.
    with assert_collectives({GATHER_STATES: 6, ALL_REDUCE: 1}):
        outputs.append(te.linear_cross_entropy(hidden, weight, labels, chunk_size=5))
        outputs.append(te.linear_log_prob(hidden, weight, labels, chunk_size=5))
    with assert_collectives({}):
        loss = sum(x.to_local().sum() for x in outputs)
        gradients = torch.autograd.grad(loss, [rows, both, hidden, weight])
    assert [x.placements for x in gradients[2:]] == [(Shard(0), Partial()), (Partial(), Shard(0))]


def check_errors(mesh):
    x, labels = torch.randn(3, 5), torch.tensor([0, 1, 2])
    logits = distribute(x, mesh, ROWS_AND_CLASSES)
    weight = distribute(torch.randn(7, 5), mesh, (Replicate(), Shard(0)))
    strided = DTensor.from_local(x, mesh, [_StridedShard(0, split_factor=3), Replicate()])
    other_mesh = distribute(labels, mesh["tp"], [Replicate()])
    cases = [
        ("must have Shard, Replicate or Partial", te.entropy, strided),
        ("must be on the mesh of input", te.cross_entropy, logits, other_mesh),
        ("target must match the 3 rows", te.cross_entropy, logits, torch.zeros(4).long()),
        ("target must match the 5 classes", te.cross_entropy, logits, torch.rand(3, 6)),
        ("each of the 5 classes", te.cross_entropy, logits, labels, torch.rand(6)),
        ("must have the shape of input_logits", te.softmax_kl_div, logits, torch.rand(3, 6)),
        ("must be a DTensor if linear_weight is", te.linear_cross_entropy, x, weight, labels),
        ("invalid label|class index", te.cross_entropy, logits, torch.tensor([0, 1, 5])),
    ]
    for message, function, *arguments in cases:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            function(*arguments)
    with pytest.raises(ValueError, match="linear_bias must have one entry for each of 7"):
        te.linear_log_prob(logits, weight, labels, linear_bias=torch.zeros(8))


def check_compile(mesh):
    def compute_losses(x, hidden, weight, labels, temperature, class_weight):
        options = {"temperature": temperature, "weight": class_weight, "z_loss": 0.1}
        return (
            te.cross_entropy(x, labels, dim=-1, return_statistics=True, **options),
            te.log_prob(x, labels, return_entropy=True),
            te.softmax(x, -1),
            te.sample(x, temperature=0.0),
            te.linear_cross_entropy(hidden, weight, labels, **options),
            te.linear_log_prob(hidden, weight, labels),
        )

    compiled = torch.compile(compute_losses, fullgraph=True, backend="aot_eager")
    arguments = make_leaf(3, 5, 5), make_leaf(3, 5, 4), make_leaf(5, 4), make_labels(3, 5)
    arguments += make_positive().requires_grad_(), make_positive(5)
    placements = dict(enumerate([ROWS_AND_CLASSES, *LAYER_PLACEMENTS[0]]))
    assert_same_call(mesh, compiled, compute_losses, arguments, {}, placements)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 4, rank)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    check_cross_entropy(mesh)
    check_other_functions(mesh)
    check_inplace_penalties(mesh)
    check_linear_functions(mesh)
    check_modules(mesh)
    check_second_derivative_of_row_shards(mesh)
    check_samplers(mesh)
    check_collective_counts(mesh)
    check_errors(mesh)
    check_compile(mesh)
    dist.destroy_process_group()


def test_four_ranks_agree_with_one_process(tmp_path):
    # The ranks fork from a server that has made the slow imports once.
    modules = ["pytest", "torch._dynamo", "torch.distributed.tensor.parallel", "torchext"]
    torch.multiprocessing.set_forkserver_preload(modules)
    torch.multiprocessing.start_processes(
        run_rank, (tmp_path / "store",), 4, start_method="forkserver"
    )


def test_plain_tensors_do_not_import_dtensor():
    code = "torchext.softmax(torch.ones(2)); print('torch.distributed.tensor' in sys.modules)"
    assert run_python(code).stdout == "False\n"
