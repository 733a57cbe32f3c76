"""The limits that several adapters declare. Each lists its values, so that it claims nothing added later."""

from hal.vendor import ANY, Limit, one_of

HALF = one_of("bfloat16", "float16")
FLOAT = one_of("bfloat16", "float16", "float32")
EITHER = one_of(False, True)

NORM_OPTIONS = {"offset": ANY, "gated": EITHER, "input_scale": ANY}
ANY_SCALING = one_of(None, "linear", "yarn", "llama3")
TABLE_POSITIONS = Limit(minimum=1, maximum=1 << 21, note="angles come from a table, so rope needs a max_position")
QK_NORMS = {"qk_norm": one_of(None, "per_head", "across_heads"), "qk_norm_offset": ANY}
ANY_ROPE = {
    "rope": one_of(None, "half", "adjacent"),
    "partial_rotary": EITHER,
    "rope_scaling": ANY_SCALING,
    "mrope": one_of(None, "blocks", "interleaved"),
}
ACTIVATIONS = {
    "activation": one_of("silu", "gelu", "gelu_tanh", "relu2", "gpt_oss"),
    "clamped": one_of(False, True),
    "gated": one_of(True, False),
}
