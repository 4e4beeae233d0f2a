"""Decoding steps whose KV caches a caller can donate."""

CONCAT = """step (float[b, 2, n, 20] x, float[b, 2, p, 20] k, float[b, 2, p, 20] v)
    => (float[b, 2, n, 20] y, float[b, 2, t, 20] k_out, float[b, 2, t, 20] v_out) {
    new = Tanh(x)
    k_out = Concat <axis=2> (k, new)
    v_out = Concat <axis=2> (v, x)
    keys = Transpose <perm=[0, 1, 3, 2]> (k_out)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    y = MatMul(weights, v_out)
}"""
MASKED = """step (float[b, 2, n, 20] x, float[b, t] mask, float[b, 2, p, 20] k,
    float[b, 2, p, 20] v) => (float[b, 2, n, 20] y, float[b, t] sums, float[b, 2] best,
    float[b, t] moved, float[b, late] tail, float[b, 2, u, 20] k_out, float[b, 2, u, 20] v_out) {
    one = Constant <value_ints=[1]> ()
    two = Constant <value_ints=[2]> ()
    inner = Constant <value_ints=[1, 2]> ()
    start = Constant <value_ints=[9]> ()
    end = Constant <value_ints=[9999]> ()
    new = Tanh(x)
    k_out = Concat <axis=2> (k, new)
    v_out = Concat <axis=2> (v, x)
    keys = Transpose <perm=[0, 1, 3, 2]> (k_out)
    scores = MatMul(x, keys)
    bias = Unsqueeze(mask, inner)
    biased = Add(scores, bias)
    weights = Softmax(biased)
    y = MatMul(weights, v_out)
    sums = CumSum(mask, one)
    best, places = TopK(mask, two)
    moved = ScatterElements <axis=1> (sums, places, best)
    tail = Slice(sums, start, end, one, two)
}"""
"""It has several kinds of kernel over a mask as long as its cache. `tail` is empty at first."""
GROUPED = """step (float[b, n, 96] x, float[b, 2, p, 16] k, float[b, 2, p, 16] v, int32[b] last,
    int32 total) => (float[b, n, 32] y, float[b, 2, t, 16] k_out, float[b, 2, t, 16] v_out) {
    y, k_out, v_out = com.microsoft.GroupQueryAttention <num_heads=2, kv_num_heads=2>
        (x, "", "", k, v, last, total)
}"""
SLOTS = """step (float[1, 16] x, int64[1, 1] slot, float[24, 16] k, float[24, 16] v)
    => (float[1, 16] y, float[24, 16] k_out, float[24, 16] v_out) {
    new = Tanh(x)
    k_out = ScatterND(k, slot, new)
    v_out = ScatterND <reduction="add"> (v, slot, x)
    keys = Transpose(k_out)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    y = MatMul(weights, v_out)
}"""
"""Its capacity is fixed. The values are added to, so a step that ran twice would show."""
BOTH = ["k", "v"]
