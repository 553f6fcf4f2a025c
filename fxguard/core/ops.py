"""What is known of torch's ops, by the name that a recorded call has. Rules get this module as `rules.ops`.

The families come first. The facts after them are made of families where they can be, so that an op which joins a family
is treated alike everywhere. A set whose comment says "plain names" is looked up with `plain_name`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in_each_rank(*forms: str) -> frozenset[str]:
    return frozenset(form.format(rank) for form in forms for rank in (1, 2, 3))


def _in_each_spelling(text: str) -> frozenset[str]:
    """As a function, in place, and as each of Python's operators."""
    return frozenset(
        form.format(name) for name in text.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    )


def plain_name(name: str) -> str:
    """Return the name that a function shares with its operator and its in-place form: "add" for "__add__"."""
    return name.removeprefix("linalg_").removeprefix("special_").strip("_")


def draws(name: str) -> bool:
    """Return whether a function of this name draws random numbers."""
    return name == "normal" or any(part in name for part in _DRAWING)


_DRAWING = _names("rand bernoulli multinomial normal_ uniform_ gumbel poisson rrelu exponential_ _gamma _dirichlet")

# Families.

ACTIVATIONS = _names("relu relu_ relu6 gelu silu elu mish hardswish hardsigmoid hardtanh leaky_relu sigmoid tanh")
CONVOLUTIONS = _in_each_rank("conv{}d")
TRANSPOSED_CONVOLUTIONS = _in_each_rank("conv_transpose{}d")
POOLINGS = _in_each_rank("max_pool{}d", "avg_pool{}d", "lp_pool{}d", "max_pool{}d_with_indices")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")
SOFTMAXES = _names("softmax log_softmax softmin special_softmax special_log_softmax")
CLASS_LOSSES = _names("cross_entropy nll_loss multi_margin_loss")
MATRIX_PRODUCTS = _names("matmul __matmul__ __rmatmul__ mm bmm einsum linear addmm addmm_ baddbmm cdist")
ARITHMETIC = _names("add add_ sub mul mul_")  # the elementwise ops that join the branches of most networks
ORDER_COMPARISONS = _names("lt le gt ge")
ELEMENTWISE = _in_each_spelling("add sub mul div truediv pow eq ne lt le gt ge and or xor") | _names("""
    true_divide multiply subtract divide maximum minimum max min clamp where lerp masked_fill masked_fill_ logical_and
    logical_or bitwise_and bitwise_or addcmul atan2 mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss
    triplet_margin_loss cosine_similarity pairwise_distance
""")
RESHAPES = _names("view reshape")
#: They take only a type or a device from any second tensor.
CONVERSIONS = _names("to type_as")
#: They take only a shape from their second tensor.
RESHAPES_AS = _names("expand_as view_as reshape_as")
CUTS = _names("chunk split tensor_split")
SLICES = _names("__getitem__ narrow")
#: They give the same numbers, in another shape or in other memory.
REARRANGEMENTS = RESHAPES | _names("unsqueeze squeeze expand expand_as flatten contiguous clone detach repeat")
RUNNING_TOTALS = _names("cumsum cumprod logcumsumexp")
RANKINGS = _names("topk sort argsort")
#: Their last result is a position along `dim`.
FINDING_POSITIONS = RANKINGS | _names("argmax argmin max min")
#: They sum a tensor up in some of its own values, or in their mean.
SUMMARIES = _names("max min amax amin mean nanmean median nanmedian quantile nanquantile kthvalue topk sort")
#: They number positions, as for a table of position embeddings.
COUNTS = _names("arange cumsum")
#: They answer Python's `if`.
QUESTIONS = _names("__bool__ equal allclose")
TO_ARRAYS = _names("numpy __array__")
#: They take `(input, dim, index)`.
INDEXING_ALONG_DIM = _names("""
    index_select index_add index_copy index_fill index_reduce gather scatter scatter_add scatter_reduce
""")

# What a recorder needs to know.

#: They are shown to a function mode, and compute nothing.
METADATA = _names("""
    size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex __len__ __hash__ __set__
    element_size get_device _set_grad_enabled device storage_offset
""")
READING_A_SIZE = _names("__len__ size shape numel nelement")
#: Methods and attributes whose answer does not change with the batch.
SAME_AT_EVERY_SIZE = _names("""
    dim ndim ndimension dtype is_floating_point is_complex device is_cuda is_nested layout requires_grad
    _set_grad_enabled
""")
#: Attributes that give a tensor, and so count as calls.
VIEW_ATTRIBUTES = _names("T mT H mH data real imag")
#: They hand values to Python, which may branch on them.
TO_PYTHON = (
    QUESTIONS
    | TO_ARRAYS
    | _names("""
    item __int__ __float__ __index__ tolist is_nonzero __contains__ data_ptr _pack_padded_sequence
""")
)
#: They hand out a tensor's memory, and what happens to it then cannot be seen.
EXPOSING_MEMORY = TO_ARRAYS | _names("__dlpack__ __cuda_array_interface__ data_ptr untyped_storage storage")
#: The number of rows that they return depends on values. So it does for a mask as an index.
SELECTIONS = _names("nonzero argwhere masked_select unique unique_consecutive bincount")
#: Plain names. They write to some rows of their first tensor, and return all of its rows.
WRITING_ROWS = _names("index_add index_copy index_put index_fill scatter scatter_add scatter_reduce")
#: Their memory may hold any old NaN.
UNINITIALISED = _names("empty empty_like new_empty empty_strided")
#: A tensor of the model's state that only these touch is a tally, and steers nothing.
TALLYING = _names("add add_ sub sub_ fill_ copy_ clone detach to")

# Gradients and precision.

#: Their backward takes every size that their forward takes, and is finite wherever the forward is.
WITH_SAFE_BACKWARD = (
    CONVOLUTIONS
    | ATTENTION
    | RESHAPES
    | _names("""
    conv_transpose2d linear matmul embedding batch_norm group_norm layer_norm relu gelu silu hardswish hardsigmoid
    hardtanh leaky_relu sigmoid tanh dropout max_pool2d avg_pool2d adaptive_avg_pool2d interpolate pad add add_ sub mul
    mean cat flatten permute transpose contiguous expand unsqueeze chunk unbind __getitem__ softmax _assert
""")
)
#: Their results carry no gradient back to their tensor arguments.
STOPPING_GRADIENTS = _names("""
    detach detach_ data empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones
    new_full new_tensor
""")
#: They follow torch's TF32 setting for matrix products.
TF32_PRODUCTS = (
    MATRIX_PRODUCTS
    | ATTENTION
    | _names("""
    bilinear addbmm baddbmm_ tensordot linalg_matmul linalg_multi_dot affine_grid lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell
""")
)

# What can go wrong in values, with shapes that the op accepts. All are plain names.

#: They check each element by itself, so more rows make a failure no likelier for any one row.
CHECKING_EACH_ELEMENT = _names("bernoulli poisson normal binary_cross_entropy gaussian_nll_loss assert assert_async")
#: They may raise for some floats or counts.
RAISING_ON_VALUES = CHECKING_EACH_ELEMENT | _names("""
    cholesky cholesky_solve cholesky_inverse inv inverse tensorinv solve tensorsolve lstsq lu lu_factor ldl_factor eig
    eigh eigvals eigvalsh svd svdvals pinv pinverse matrix_power multinomial histc quantile nanquantile
""")
#: They are not finite for some finite first operand.
WITH_A_POLE = _names("""
    log log2 log10 log1p logit sqrt rsqrt reciprocal exp exp2 expm1 acos asin atanh acosh sinh cosh lgamma digamma
    erfinv arccos arcsin arctanh arccosh gammaln psi ndtri erfcx matrix_exp i0 i1 modified_bessel_i0 modified_bessel_i1
    mvlgamma multigammaln logdet slogdet det rdiv rtruediv rpow
""")
#: They are not finite for some finite second operand.
WITH_A_POLE_IN_OTHER = _names("""
    div divide true_divide truediv itruediv idiv floor_divide floordiv remainder mod fmod xlogy xlog1py
""")
#: They multiply as often as an operand or a length says, so they can overflow by any of those.
POWERS = _names("pow float_power matrix_power ldexp prod cumprod polygamma zeta")
#: They look whole numbers up in a table whose length their arguments do not show plainly.
OTHER_LOOKUPS = _names("embedding_bag take put take_along_dim index_put")
#: A length among their arguments says how long the result is, and does not enter its values.
SHAPING = (
    RESHAPES
    | CUTS
    | _names("""
    unflatten expand broadcast_to repeat tile repeat_interleave narrow getitem setitem as_strided pad interpolate zeros
    ones empty rand randn new_zeros new_ones new_empty new size resize
""")
)
#: Their result is no statistic of the batch, even where it has lost the batch axis.
NO_STATISTIC = SHAPING | _names("any all is_all_true is_any_true select unbind")
#: Each whole number in their result is one from their first tensor.
KEEPING_NUMBERS = REARRANGEMENTS | CONVERSIONS | _names("long int cuda cpu repeat_interleave roll flip getitem")

# Parameters.

_PARAMETERS = [
    (RUNNING_TOTALS | _names("argmax argmin max min sort argsort unbind unflatten narrow"), "input dim"),
    (INDEXING_ALONG_DIM, "input dim index"),
    (ARITHMETIC, "input other"),
    (CONVOLUTIONS, "input weight bias stride padding dilation"),
    (TRANSPOSED_CONVOLUTIONS, "input weight bias stride padding output_padding groups dilation"),
    (_in_each_rank("max_pool{}d"), "input kernel_size stride padding dilation ceil_mode"),
    (_in_each_rank("avg_pool{}d"), "input kernel_size stride padding ceil_mode"),
    (_in_each_rank("adaptive_avg_pool{}d"), "input output_size"),
    (RECURRENT, "input hx params has_biases num_layers dropout train bidirectional batch_first"),
    ({"topk", "kthvalue"}, "input k dim"),
    ({"chunk"}, "input chunks dim"),
    ({"split"}, "input split_size dim"),
    ({"tensor_split"}, "input sections dim"),
    ({"cat"}, "tensors dim"),
    ({"cross"}, "input other dim"),
    ({"flatten"}, "input start_dim end_dim"),
    ({"one_hot"}, "input num_classes"),
    ({"linear"}, "input weight bias"),
    ({"interpolate"}, "input size scale_factor"),
    ({"gumbel_softmax"}, "logits tau hard eps dim"),
    ({"batch_norm"}, "input running_mean running_var weight bias training"),
    ({"instance_norm"}, "input running_mean running_var weight bias use_input_stats"),
    ({"group_norm"}, "input num_groups"),
    ({"layer_norm"}, "input normalized_shape"),
]
#: The names of an op's first parameters, in order. For `batch_norm` they are those of `torch.nn.functional`.
PARAMETERS = {name: tuple(parameters.split()) for names, parameters in _PARAMETERS for name in names}


def argument(name: str, parameter: str, args: Sequence[Any], kwargs: Mapping[str, Any], default: Any = None) -> Any:
    """Return what a call of the op `name` passes for one of its `PARAMETERS`, by position or by keyword."""
    position = (PARAMETERS.get(name) or PARAMETERS[plain_name(name)]).index(parameter)
    return args[position] if position < len(args) else kwargs.get(parameter, default)
