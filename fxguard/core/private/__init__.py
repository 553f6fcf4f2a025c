"""Every use of torch's private API. ruff keeps that API out of all other folders.

A name that a new torch may drop or change belongs to a `Feature`. Where a feature does not work, fxguard does without
it, and the report says so. `tests/torch_api/` holds the behaviour that each is relied on for.
"""

from .autograd import WATCHING_BACKWARD, run_backward
from .dynamo import (
    BACKEND_FEATURES,
    LEAVING_TRACING,
    checkpointed_subgraph,
    compile_with,
    editable_copy,
    example_value,
    extra_input,
    intercept_in_dynamo,
    is_weight_input,
    module_of,
    outside_tracing,
    reach_inside_ddp,
)
from .fakes import (
    FAKE_TENSORS,
    Fakes,
    axis_names,
    expression,
    fake_limitation,
    faking,
    is_fake_limitation,
    is_plain_fake,
    lacks_fake_form,
)
from .features import FEATURES, Feature, Unavailable, forget_missed, notes
from .graphs import (
    CODE,
    GRAPH,
    MAKING_GRAPHS,
    code_of,
    compile_forward,
    fx_assert,
    graph_module_state,
    graph_of,
    is_read_as_fx_graph,
    keywords_of_export,
    regenerate_code,
)
from .kernels import WATCHING_FUNCTIONS, backward_context, watching_functions
from .live import (
    DEVICE_CONTEXT,
    LOADER_WORKER,
    PARSING_A_MOVE,
    REPLAYING,
    UNSCALING,
    add_one,
    function_named,
    has_gradient_hooks,
    is_autocasting,
    is_innermost_mode,
    is_transformed,
    norms,
)
from .losses import reductions_behind
from .modules import (
    BUFFERS,
    CALL_HOOKS,
    CHILDREN,
    CONVERSION,
    COPYING_MODULES,
    MODULE_CALL,
    PARAMETERS,
    REGISTRATION,
    SHARING_BUFFERS,
    STATE_DICT_VERSIONS,
    AdaptiveOutput,
    BatchNormBase,
    TraceableDict,
    buffer_setter,
    buffer_slots,
    child_slots,
    forget_compiled_call,
    global_hook_tables,
    has_backward_hooks,
    is_preparing_for_qat,
    is_traced_as_root,
    layers_converted_from,
    own_attributes,
    slot_tables,
    state_dict_hooks,
    table_names,
    weights,
)
from .operators import (
    CONDUITS,
    OPS_MODULE,
    WATCHING_OPERATORS,
    OpWatcher,
    aten_name,
    is_foreign_operator,
    op_arguments,
    written_arguments,
)
from .parallel import (
    ANSWERING_COLLECTIVES,
    ENLARGING_THE_WORLD,
    IMITATING_DATA_PARALLEL,
    LEFT_UNFILLED,
    REPAIRING_REPLICAS,
    REPLICATE,
    collectives,
    enlarged_world,
    gather_with,
    is_functional_collective,
    is_sharded,
    lone_group,
    scatter_with,
)
from .process import (
    LOADER_ITERATOR,
    PARAMETRIZATION_CACHE,
    PENDING_CUDA_SEED,
    as_first_worker,
    default_device_setting,
    may_have_compiled,
    own_parametrization_cache,
    pending_cuda_seed_restored,
    print_options,
    state_without_workers,
)
from .ranks import (
    BROADCASTING_STATE,
    COMPARING_WEIGHTS,
    FOLLOWING_RANKS,
    HOOKING_BUILTIN,
    JOINED_BACKWARD,
    JOINED_UNUSED_WEIGHTS,
    MAKING_ITS_REDUCER,
    REFUSING_SYNC_NORMS,
    LocalReducer,
    divides_by_all_ranks,
    group_of_one,
    is_redirected,
)
from .scripts import SCRIPT_OBJECTS, SCRIPT_QUESTIONS, WATCHING_SCRIPTS, is_scripted, tracing, watching_script_functions
from .tensors import LOOKING_AT_TENSORS, has_storage, storage_id, storage_of, unseen, unwatched, version
from .tools import (
    COMPILERS_CALLBACKS,
    before_each_compilation,
    exporting,
    follows_data,
    in_backward,
    outside_transforms,
    uncompiled,
)
