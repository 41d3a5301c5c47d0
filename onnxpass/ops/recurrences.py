"""The recurrent layers that an export writes as local functions, each with a `Scan` for its body.

All compute in float32, take the state from before the first token, and give the one after the last.
With B rows, T tokens, H heads, and G heads of queries and keys that H / G neighbouring heads share:

    GatedLinearRule   S = exp(g) S + k v'                      y = S' q
    GatedDeltaRule    S = exp(g) S;  S += k beta (v - S' k)'   y = S' q
        query, key [B, T, G * dk]   value, y [B, T, H * dv]   state [B, H, dk, dv]
        log_decay [B, T, H] or [B, T, H * dk]   beta [B, T, H]

    SelectiveScan     S = exp(step rate) S + step value key'   y = S query
        query, key [B, T, N]   value, step, y [B, T, D]   state [B, D, N]   rate [D, N]
"""

import onnx
import onnx_ir as ir

DOMAIN = "onnxpass.recurrences"
LINEAR_RULE = "GatedLinearRule"
DELTA_RULE = "GatedDeltaRule"
SELECTIVE_SCAN = "SelectiveScan"

_HEADER = f'<domain: "{DOMAIN}", opset_import: ["" : 18]>'
# Gives each operand of a rule an axis of H heads. Queries and values become rows, keys and decays columns.
_SPLIT_HEADS = """
    rows_and_tokens = Constant <value_ints = [0, 0]> ()
    one = Constant <value_ints = [1]> ()
    rest = Constant <value_ints = [-1]> ()
    heads = Shape <start = 1, end = 2> (state)
    key_size = Shape <start = 2, end = 3> (state)
    key_width = Shape <start = 2> (key)
    key_heads = Div (key_width, key_size)
    repeats = Div (heads, key_heads)
    grouped = Concat <axis = 0> (rows_and_tokens, key_heads, one, key_size)
    repeated = Concat <axis = 0> (repeats, one)
    as_rows = Concat <axis = 0> (rows_and_tokens, heads, one, rest)
    as_columns = Concat <axis = 0> (rows_and_tokens, heads, rest, one)
    merged = Concat <axis = 0> (rows_and_tokens, rest)
    grouped_queries = Reshape (query, grouped)
    all_queries = Expand (grouped_queries, repeated)
    queries = Reshape (all_queries, as_rows)
    grouped_keys = Reshape (key, grouped)
    all_keys = Expand (grouped_keys, repeated)
    keys = Reshape (all_keys, as_columns)
    values = Reshape (value, as_rows)
    decay = Exp (log_decay)
    decays = Reshape (decay, as_columns)
"""
_BODIES = {
    LINEAR_RULE: f"""(query, key, value, state, log_decay) => (output, final_state) {{
        {_SPLIT_HEADS}
        final_state, results = Scan (state, queries, keys, values, decays) <
            num_scan_inputs = 4, scan_input_axes = [1, 1, 1, 1], scan_output_axes = [1],
            body = token (float[?, ?, ?, ?] before, float[?, ?, 1, ?] q, float[?, ?, ?, 1] k,
                          float[?, ?, 1, ?] v, float[?, ?, ?, 1] g)
                => (float[?, ?, ?, ?] after, float[?, ?, 1, ?] y) {{
                faded = Mul (before, g)
                update = Mul (k, v)
                after = Add (faded, update)
                y = MatMul (q, after)
            }}>
        output = Reshape (results, merged)
    }}""",
    DELTA_RULE: f"""(query, key, value, state, log_decay, beta) => (output, final_state) {{
        {_SPLIT_HEADS}
        key_rows = Reshape (all_keys, as_rows)
        betas = Reshape (beta, as_rows)
        final_state, results = Scan (state, queries, keys, key_rows, values, decays, betas) <
            num_scan_inputs = 6, scan_input_axes = [1, 1, 1, 1, 1, 1], scan_output_axes = [1],
            body = token (float[?, ?, ?, ?] before, float[?, ?, 1, ?] q, float[?, ?, ?, 1] k,
                          float[?, ?, 1, ?] k_row, float[?, ?, 1, ?] v, float[?, ?, ?, 1] g,
                          float[?, ?, 1, 1] b)
                => (float[?, ?, ?, ?] after, float[?, ?, 1, ?] y) {{
                faded = Mul (before, g)
                recalled = MatMul (k_row, faded)
                error = Sub (v, recalled)
                correction = Mul (error, b)
                update = Mul (k, correction)
                after = Add (faded, update)
                y = MatMul (q, after)
            }}>
        output = Reshape (results, merged)
    }}""",
    # The rate is carried along, since OpenVINO rejects a Scan that reads an outer value.
    SELECTIVE_SCAN: """(query, key, value, state, step, rate) => (output, final_state) {
        third = Constant <value_ints = [2]> ()
        fourth = Constant <value_ints = [3]> ()
        scaled = Mul (value, step)
        queries = Unsqueeze (query, fourth)
        keys = Unsqueeze (key, third)
        values = Unsqueeze (scaled, fourth)
        steps = Unsqueeze (step, fourth)
        final_state, last_rate, results = Scan (state, rate, queries, keys, values, steps) <
            num_scan_inputs = 4, scan_input_axes = [1, 1, 1, 1], scan_output_axes = [1],
            body = token (float[?, ?, ?] before, float[?, ?] a, float[?, ?, 1] q, float[?, 1, ?] k,
                          float[?, ?, 1] v, float[?, ?, 1] dt)
                => (float[?, ?, ?] after, float[?, ?] same_a, float[?, ?, 1] y) {
                same_a = Identity (a)
                log_decay = Mul (dt, a)
                decay = Exp (log_decay)
                faded = Mul (before, decay)
                update = Mul (k, v)
                after = Add (faded, update)
                y = MatMul (after, q)
            }>
        output = Squeeze (results, fourth)
    }""",
}


def function_for(name: str) -> ir.Function:
    """Return a new copy of the function of this name, in opset 18."""
    return ir.serde.deserialize_function(onnx.parser.parse_function(f"{_HEADER} {name} {_BODIES[name]}"))
