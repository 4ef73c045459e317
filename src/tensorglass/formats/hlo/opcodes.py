"""Which of our ops HLO has too. Any other that we define is our own, and XLA could not read it."""

_NAMES = """
    abs acos acosh add add-dependency after-all and asin asinh atan2 atanh batch-norm-grad batch-norm-inference
    batch-norm-training bitcast bitcast-convert broadcast call cbrt ceil cholesky clamp compare complex concatenate
    conditional constant convert convolution copy cosh cosine count-leading-zeros divide domain dot dynamic-slice
    dynamic-update-slice erf exponential exponential-minus-one fft floor fusion gather get-dimension-size
    get-tuple-element imag iota is-finite log log-plus-one logistic map maximum minimum mulhi multiply negate not
    opt-barrier or pad parameter partition-id popcnt power real reduce reduce-precision reduce-window remainder
    replica-id reshape reverse rng-bit-generator round-nearest-afz round-nearest-even rsqrt scaled-dot scatter
    select select-and-scatter shift-left shift-right-arithmetic shift-right-logical sign sine sinh slice sort sqrt
    subtract tan tanh topk transpose triangular-solve tuple while xor
"""
SHARED_WITH_HLO = frozenset(_NAMES.split())
