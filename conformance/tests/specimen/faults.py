"""Each planted fault, the few cases of the default tier that catch it, and words that its failure must contain."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    cases: str
    words: str


def _table(text):
    return [Fault(*line.split(maxsplit=2)) for line in text.strip().splitlines()]


# Kinds that have been reported publicly in other projects' kernels. One more, a test that fails a correct kernel for
# breaking ties its own way, is what the "reordered" style guards against.
REPORTED = _table("""
nan-row-repeats-an-expert         router/sample/padding            expected distinct ids
bias-in-weights                   router/sample/routing-shapes/2,* weights[
groups-ranked-by-max              router/sample/values             no near-tie
dropped-groups-zero               router/sample/negative-scores    no near-tie
bias-narrowed                     router/sample/fine-bias          no near-tie
scale-applied-twice               moe/sample/routing-weights       times the expected
shared-expert-reduced-twice       moe/sample/parallel              rank 0
minus-one-wraps                   experts/sample/dead-ids          elements are wrong
dead-rows-summed                  experts/sample/dead-ids          NaN comes from
empty-grid-breaks-later-calls     experts/sample/dead-ids          invalid configuration
counts-from-running-totals        experts/sample/skewed-routing    elements are wrong
row-offset-overflows              experts/sample/many-rows         all zero
tile-count-rounded-down           experts/sample/values/2          column 256
int8-zero-row                     experts/sample/int8-zeros        NaN comes from
input-overwritten-before-shared   moe/sample/values                x was changed
unused-slots-times-zero           attention/sample/values          NaN comes from
mask-aligned-to-first-key         attention/sample/mask-edges      elements are wrong
window-one-too-wide               attention/sample/mask-edges/causal=True,window=1  elements are wrong
head-size-not-a-power-of-two      attention/sample/values          power of 2
gqa-divides-by-kv-heads           attention/sample/values          head 2
empty-splits-merge-to-nan         attention/sample/long-context/float32,window=200,has_sinks=False  NaN comes from
values-sum-overflows-float16      attention/sample/value-accumulation  is inf
splits-depend-on-batch            attention/sample/batch-invariance/1  claims batch invariance
slot-minus-one-wraps              attention/sample/padding         changed where the batch writes nothing
store-counts-padded-rows          qkv/sample/values                cache.k
pairing-always-half               qkv/sample/values/1              elements are wrong
rotary-size-is-head-size          qkv/sample/positions/adjacent,partial_rotary=True,mrope=None  elements are wrong
mrope-in-blocks                   qkv/sample/values/1              elements are wrong
gates-assumed-contiguous          deltanet/sample/strides          mixed inputs
stale-state                       deltanet/sample/chunk-edges      NaN comes from
graph-slot-tail-stale             attention/sample/graph-replay    changed where the batch writes nothing
graph-kv-lengths-frozen           attention/sample/graph-replay    replay
""")

OTHERS = _table("""
logits-narrowed                   router/sample/fine-logits        no near-tie
softplus-overflows                router/sample/extreme-logits     rows shifted
softmax-without-max               router/sample/extreme-logits     rows shifted
softmax-over-padding-lanes        router/sample/values             weights[
tie-repeats-an-expert             router/sample/ties               expected distinct ids
bias-in-float16                   router/sample/fine-bias          no near-tie
token-id-cut-to-32-bits           router/sample/token-ids          ids[
negative-token-id-wraps           router/sample/token-ids          ids[
renormalises-zero-by-zero         router/sample/extreme-logits     NaN comes from
renormalises-with-large-eps       router/sample/extreme-logits     weights[
scale-only-when-renormalised      router/sample/values             about 0.4 times
routing-weights-narrowed          router/sample/values             weights[
ids-in-8-bits                     router/sample/values             ids[
ids-in-int64                      router/sample/values             expected torch.int32
gate-clamped-below                experts/sample/activation        elements are wrong
alpha-fixed                       experts/sample/values/8          out[
gelu-by-tanh-in-bfloat16          experts/sample/activation/bfloat16,*  elements are wrong
up-sum-in-16-bits                 experts/sample/accumulation      elements are wrong
down-sum-in-16-bits               experts/sample/down-accumulation elements are wrong
id-cut-to-32-bits                 experts/sample/dead-ids          elements are wrong
id-past-the-end-clamped           experts/sample/dead-ids          elements are wrong
repeated-id-counts-once           experts/sample/skewed-routing    elements are wrong
weights-made-positive             experts/sample/routing-weights   token 0, 4
capacity-drops-tokens             experts/sample/skewed-routing    elements are wrong
bias-outside-the-weight           experts/sample/routing-weights   elements are wrong
dead-weight-times-zero            experts/sample/dead-ids          NaN comes from
dead-ids-cleared-in-place         experts/sample/dead-ids          ids was changed
second-chunk-lost                 experts/sample/token-counts      token 4096, 4097
int8-scale-of-first-expert        experts/sample/values            elements are wrong
int8-minus-128-lost               linear/sample/int8-full-scale    elements are wrong
int8-needs-both-smoothing-vectors experts/sample/int8-smoothing    no w13_smooth
int8-smoothing-divides            linear/sample/int8-smoothing     elements are wrong
int8-one-scale-for-all-tokens     linear/sample/magnitudes         elements are wrong
int8-truncates                    linear/sample/int8-rounding      elements are wrong
int8-sums-saturate                linear/sample/int8-full-scale    elements are wrong
router-dtype-ignored              moe/sample/wide-logits/float16   elements are wrong
router-weight-narrowed            moe/sample/wide-router-weight    elements are wrong
logit-bias-added-to-given-logits  moe/sample/values/1              elements are wrong
shared-expert-unclamped           moe/sample/values/1              elements are wrong
own-all-reduce-not-declared       moe/sample/parallel              about 2
build-scales-bias-in-place        linear/sample/values             weight bias was changed
weight-assumed-contiguous         linear/sample/strides            weights)
weights-come-back-packed          linear/sample/values             op.weights()
claimed-option-raises             linear/sample/values             not written yet
result-aliases-scratch            linear/sample/interleaved        must not alias
result-cached-by-address          linear/sample/interleaved        the same memory
result-in-float32                 linear/sample/values             is torch.float32
input-assumed-aligned             linear/sample/strides            misaligned address
unit-stride-assumed               linear/sample/strides            columns inputs
zero-stride-taken-as-width        linear/sample/strides            broadcast inputs
input-offset-overflows            linear/sample/far-rows           token 2
tf32                              linear/sample/values             elements are wrong
bfloat16-through-float16          linear/sample/magnitudes         rows of sizes
sum-in-16-bits                    linear/sample/accumulation       elements are wrong
bias-lost-past-switch             linear/sample/values             T=38
wrong-at-switch                   linear/sample/switches           T=37
wrong-at-largest-size             linear/sample/edges              column 39999
wrong-at-one-tile-count           linear/sample/token-counts       T=64
graph-workspace-regrown           linear/sample/graph-replay       freed memory
graph-host-sync                   linear/sample/graph-replay       reads a tensor on the host
graph-input-copied-outside        linear/sample/graph-replay       replay
graph-launch-hidden-from-capture  linear/sample/graph-replay       replay
graph-scalar-tied-to-tokens       linear/sample/graph-trace        ties a trace to the token count
graph-shape-from-data             experts/sample/graph-trace       a shape depend on the data
graph-routing-frozen              experts/sample/graph-replay      replay
graph-scalar-from-data            experts/sample/graph-trace       depends on the data
graph-split-count-frozen          attention/sample/graph-replay    replay
aborts                            norm/sample/values               SIGABRT
segfaults                         norm/sample/values               SIGSEGV
exits                             norm/sample/values               SystemExit
hangs                             norm/sample/values               it hung
impossible-limits                 norm/sample                      no spec fits
second-kernel-wrong               norm/spare                       elements are wrong
writes-past-its-output            norm/sample/values               past the end of
writes-before-its-input           norm/sample/values               outside x
output-read-before-written        norm/sample/values               NaN comes from
residual-updated-in-place         norm/sample/values               residual was changed
scales-the-residual               norm/sample/values               elements are wrong
constant-cached-by-shape          norm/sample/interleaved          other weights and constants
squares-in-16-bits                norm/sample/magnitudes           rows of sizes
sum-of-squares-in-16-bits         norm/sample/norm-accumulation/bfloat16  outlier
mean-over-padded-width            norm/sample/values               times the expected
reduction-depends-on-batch        norm/sample/batch-invariance     claims batch invariance
rows-bounded-by-max-tokens        norm/sample/per-head             5 heads
nan-row-leaks                     norm/sample/padding              NaN comes from
eps-outside-the-root              norm/sample/magnitudes           elements are wrong
eps-fixed                         norm/sample/magnitudes           elements are wrong
silu-overflows                    norm/sample/magnitudes           NaN comes from
empty-sequence-ends-the-batch     attention/sample/padding         sequences with no tokens
store-stops-at-first-padding      qkv/sample/unstored-rows         cache.k
store-assumes-token-major         attention/sample/unstored-rows   cache.k
bound-taken-as-length             attention/sample/padding         all zero
length-in-16-bits                 attention/sample/very-long-context  66000
block-number-in-16-bits           attention/sample/high-blocks     66,000
cache-offset-overflows            attention/sample/far-blocks      past element 2^31
block-zero-taken-as-absent        attention/sample/values          elements are wrong
window-ignored-in-decode          attention/sample/mask-edges/causal=True,window=200  elements are wrong
last-key-lost-in-long-context     attention/sample/long-context/bfloat16,*  elements are wrong
wide-window-cut-to-a-tile         attention/sample/mask-edges/causal=True,window=200  elements are wrong
scale-ignored                     attention/sample/values          elements are wrong
scores-sum-in-16-bits             attention/sample/score-accumulation  elements are wrong
values-sum-in-bfloat16            attention/sample/value-accumulation  q = 0
tanh-overflows                    attention/sample/extreme-scores  NaN comes from
mask-is-minus-10000               attention/sample/extreme-scores  elements are wrong
running-max-starts-at-zero        attention/sample/extreme-scores  elements are wrong
sink-per-256-keys                 attention/sample/long-context/float32,window=None,has_sinks=True  out[
q-is-a-view-of-the-input          qkv/sample/values/18             shares memory with x
k-takes-the-q-norm                qkv/sample/values                cache.k
plain-positions-on-one-axis       qkv/sample/positions/half,partial_rotary=False,blocks  one position a token
table-too-short                   qkv/sample/positions             positions up to
positions-in-float16              qkv/sample/positions             positions up to
yarn-amplitude-lost               qkv/sample/values/1              elements are wrong
decay-overflows                   deltanet/sample/extreme-gates    NaN comes from
negative-state-slot-wraps         deltanet/sample/negative-slots   changed where the batch writes nothing
one-token-prompt-resumes          deltanet/sample/chunk-edges      NaN comes from
state-cleared-by-multiplying      deltanet/sample/values           NaN comes from
short-chunk-forgets-history       deltanet/sample/chunk-edges      state.conv
decay-lost-between-chunks         deltanet/sample/chunk-edges      [130]
state-narrowed                    deltanet/sample/state-precision/bfloat16  state.recurrent
state-sum-in-16-bits              deltanet/sample/state-accumulation  state.recurrent
key-heads-tiled                   deltanet/sample/values           elements are wrong
l2-eps-as-floor                   deltanet/sample/extreme-gates    inputs of size
decode-inferred-from-counts       attention/sample/batch-kinds     as many tokens as sequences
plan-cached-by-lengths            attention/sample/same-lengths    the same lengths and buffers
table-cached-without-beta         qkv/sample/neighbours/1          another beta_fast
fast-path-looks-at-x-alone        experts/sample/one-strided       columns weights
staging-buffer-shared-by-threads  linear/sample/threads            another thread
at-most-64-heads                  attention/sample/one-large-size  elements are wrong
bias-of-first-column-tile         linear/sample/many-tokens        column 256
rows-on-a-16-bit-grid-axis        norm/sample/very-many-tokens     the last rows
full-tile-taken-as-empty          experts/sample/expert-loads      rows for each expert
scan-stops-at-1024-sequences      attention/sample/many-sequences  token 1024
last-key-lost-at-one-length       attention/sample/every-length    elements are wrong
at-most-32-splits                 attention/sample/split-keys      elements are wrong
table-ends-at-2-to-the-19         qkv/sample/far-positions         positions up to
weights-through-float16           linear/sample/small-weights      about 1e-7
""")

# Kinds that an outside review planted, and that the default tier once missed.
ONCE_MISSED = _table("""
masked-tile-leaves-maximum-at-zero  attention/sample/crossed-extremes/4  scores hugely negative
token-and-head-in-16-bits           attention/sample/large-products/lopsided,2  all zero
workspace-of-2-to-the-22-elements   experts/sample/large-products/lopsided,3    all zero
split-read-before-it-is-written     attention/sample/many-launches/plain  suspect a race
ties-broken-by-a-nudge              router/sample/near-ties             no near-tie
keys-behind-the-window-times-zero   attention/sample/unused-memory      NaN comes from
expert-offset-overflows             experts/sample/far-experts          all zero
""")

# For these, the specimen takes the later weight formats too.
IN_FORMATS = _table("""
high-nibble-first                 linear/sample/formats/mxfp4      elements are wrong
nibbles-half-a-block-apart        linear/sample/formats/mxfp4      elements are wrong
int4-as-twos-complement           linear/sample/formats/int4+g128  elements are wrong
zero-point-ignored                linear/sample/formats/*zero      elements are wrong
zero-point-off-by-one             linear/sample/formats/*zero      elements are wrong
zero-point-in-4-bits              linear/sample/extreme-codes/int4+g128+zero  full scale
int4-scale-made-positive          linear/sample/formats/int4*      elements are wrong
int4-scale-read-as-op-dtype       linear/sample/formats/int4*      out[
group-size-fixed                  linear/sample/formats/int4+g64*  elements are wrong
block-inferred-from-shapes        linear/sample/formats/fp8        elements are wrong
short-last-block-dropped          linear/sample/formats/fp8+fp8    elements are wrong
up-starts-a-new-block             experts/sample/formats/fp8       elements are wrong
gate-global-used-for-up           experts/sample/formats/nvfp4     elements are wrong
global-scale-divides              linear/sample/formats/nvfp4      elements are wrong
tensor-scale-of-first-expert      experts/sample/formats/fp8_tensor  elements are wrong
byte-scales-assumed-contiguous    linear/sample/formats/mxfp4      weights)
e4m3-read-as-fnuz                 linear/sample/formats/fp8        about 0.5
e4m3-subnormals-flushed           linear/sample/extreme-codes      subnormal codes
e2m1-subnormal-flushed            linear/sample/extreme-codes      subnormal codes
subnormal-scales-flushed          linear/sample/extreme-codes/nvfp4  subnormal codes
e4m3-top-exponent-lost            linear/sample/extreme-codes      full scale
4-bit-sums-in-16-bits             linear/sample/extreme-codes/int4+g128+zero+int8  full scale
e8m0-zero-is-nan                  linear/sample/extreme-scales     NaN comes from
scales-through-float16            linear/sample/extreme-scales     scales times 2^
activations-left-in-float         linear/sample/activation-runs    elements are wrong
activation-scale-for-whole-row    linear/sample/activation-runs    elements are wrong
activations-truncated             linear/sample/activation-runs    elements are wrong
zero-run-divides-by-zero          linear/sample/activation-runs    NaN comes from
""")

# For these, it takes the 8-bit caches too.
IN_CACHES = _table("""
cache-scale-not-applied           attention/sample/cache-codes/fp8*   cache.k
cache-scales-swapped              qkv/sample/cache-codes/fp8*         cache.k
cache-scale-of-first-head         attention/sample/cache-codes/fp8*   out[
cache-not-clamped                 attention/sample/cache-codes/fp8*   rows times 12
cache-subnormals-flushed          attention/sample/cache-codes/fp8*   cache.k
cache-codes-truncated             attention/sample/cache-codes/int8*  cache.k
cache-scale-shared-by-heads       attention/sample/cache-codes/int8*  cache.k
cache-scales-assumed-head-major   attention/sample/cache-codes/int8,stacked  out[
""")

# With one of these, it has an indexer. The first two are of kinds that other projects have reported.
IN_INDEXER = _table("""
index-tie-buffer-overflows        indexer/sample/very-long-context   no near-tie
index-relu-missing                indexer/sample/values              no near-tie
index-weights-inside-relu         indexer/sample/values              no near-tie
index-relu-on-plain-dots          indexer/sample/tied-scores         no near-tie
index-keys-in-fp8                 indexer/sample/near-ties           no near-tie
index-scores-in-16-bits           indexer/sample/fine-scores         no near-tie
index-at-most-64-heads            indexer/sample/one-large-size/1,*  no near-tie
index-negative-scores-reversed    indexer/sample/tied-scores         negative scores
index-masked-with-zero            indexer/sample/tied-scores         only candidates that it sees
index-ties-at-the-threshold-dropped  indexer/sample/tied-scores      before any -1
index-nan-leaves-holes            indexer/sample/nan-queries         before any -1
index-in-16-bits                  indexer/sample/very-long-context   needles
index-filler-is-zero              indexer/sample/newest-keys         then -1
index-own-key-unseen              indexer/sample/newest-keys         rising scores
index-drafts-see-each-other       indexer/sample/batch-kinds         equal drafts
index-unfinished-row-seen         indexer/sample/newest-keys         only candidates that it sees
index-unfinished-group-dropped    indexer/sample/values              visible tokens in order
index-maximum-over-whole-block    indexer/sample/values              no near-tie
index-local-block-from-length     indexer/sample/values              among them
index-padding-rows-unwritten      indexer/sample/padding             a padding row holds 0
index-slot-minus-one-wraps        indexer/sample/unstored-rows       changed where the batch writes nothing
index-pooled-slot-divided         indexer/sample/unstored-rows       cache.k
index-ties-broken-by-a-nudge      indexer/sample/small-scores        no near-tie
index-graph-width-frozen          indexer/sample/graph-replay        replay
""")

# With one of these, it has pooling, pooled attention and hyper-connections.
IN_POOLED = _table("""
pool-groups-from-chunk-start      pooling/sample/group-edges/0            Slots are wrong
pool-tail-written-before-read     pooling/sample/group-edges/0            rows[
pool-ring-ignores-drafts          pooling/sample/group-edges/0            state.tail
pool-saves-only-new-tokens        pooling/sample/group-edges/0            state.tail
pool-first-group-overlaps-zeros   pooling/sample/group-edges/1            rows[
pool-halves-swapped               pooling/sample/group-edges/1            rows[
pool-softmax-without-max          pooling/sample/extreme-pooling-gates    NaN comes from
pool-adds-in-16-bits              pooling/sample/long-groups/bfloat16     rows[
pool-rotates-to-last              pooling/sample/group-positions/half,rotates_last=False  rows[
pool-padding-slots-unwritten      pooling/sample/padding/0                is 0; expected -1
pool-slot-minus-one-wraps         pooling/sample/negative-slots           changed where the batch writes nothing
pooled-row-seen-early             pooled_attention/sample/both-edges      q of zero
pooled-row-seen-late              pooled_attention/sample/both-edges      q of zero
pooled-sink-twice                 pooled_attention/sample/both-edges      q of zero
pooled-merge-without-max          pooled_attention/sample/unequal-parts   NaN comes from
pooled-rows-behind-the-window-times-zero  pooled_attention/sample/unused-memory  NaN comes from
hyper-row-and-column-in-22-bits   hyper_connection/sample/large-products  all zero
hyper-sum-misses-a-barrier        hyper_connection/sample/many-launches   suspect a race
hyper-mixing-transposed           hyper_connection/sample/values          elements are wrong
hyper-post-scale-fixed            hyper_connection/sample/interleaved/1   gains[
hyper-squares-in-16-bits          hyper_connection/sample/stream-magnitudes/float16*  out[
hyper-softmax-without-max         hyper_connection/sample/saturated-gains  NaN comes from
hyper-one-step-more               hyper_connection/sample/sinkhorn-steps  1 steps
""")

# For these, it has the recurrent mixers' later options.
IN_MIXERS = _table("""
decay-along-values                deltanet/sample/extreme-decays/per_channel=True*  elements are wrong
bound-as-a-clamp                  deltanet/sample/extreme-decays/*-5.0*   elements are wrong
chunk-decay-factored              deltanet/sample/extreme-decays   NaN comes from
chunk-decay-by-differences        deltanet/sample/extreme-decays   a of 60,000
inverse-by-squaring               deltanet/sample/extreme-gates    one token repeated
prompt-drops-its-first-state      mamba2/sample/chunk-edges        elements are wrong
conv-bias-lost-in-decode          mamba2/sample/values             elements are wrong
groups-tiled                      mamba2/sample/values             elements are wrong
skip-takes-the-step               mamba2/sample/values             elements are wrong
step-overflows                    mamba2/sample/extreme-steps      dt of 100
step-clamped-to-its-first-range   mamba2/sample/state-precision    state.recurrent
drafts-enter-the-convolution      mamba2/sample/drafts             state.conv
prompt-of-drafts-keeps-old-state  deltanet/sample/drafts           nothing but drafts
commit-takes-at-least-one         deltanet/sample/drafts           a token and its drafts
commit-skips-the-decay            mamba2/sample/drafts             state.recurrent
rejected-drafts-times-zero        mamba2/sample/drafts             NaN comes from
commit-narrows-the-state          deltanet/sample/state-precision/bfloat16  state.recurrent
commit-wraps-a-negative-slot      mamba2/sample/negative-slots     changed where the batch writes nothing
save-length-taken-as-relative     mamba2/sample/saved-states       short prompts
save-rounded-to-a-chunk           deltanet/sample/saved-states     state.recurrent
save-takes-the-last-inputs        mamba2/sample/saved-states       state.conv
state-update-lost-in-a-race       mamba2/sample/many-launches      suspect a race
sigmoid-gate-taken-as-silu        norm/sample/magnitudes           elements are wrong
first-gate-applied-last           norm/sample/magnitudes           elements are wrong
residual-returned-gated           norm/sample/magnitudes           residual[
groups-share-one-mean             norm/sample/uneven-groups        elements are wrong
""")

# With one of these, it has attention's later options and the merge.
IN_LATER_OPTIONS = _table("""
later-out-left-unwritten             attention/later/given-out                    NaN comes from
later-keys-behind-times-zero         attention/later/later-options/freed,*        NaN comes from
later-unchosen-keys-times-zero       attention/later/unused-memory/chosen         NaN comes from
later-values-cut-to-key-size         attention/later/later-options/wide-values,1  all zero
later-scale-by-value-size            attention/later/later-options/narrow-values,*  out[
later-heads-end-at-256               attention/later/wide-heads                   out[
later-lse-in-base-2                  attention/later/later-options/lse,*          1.443 times
later-lse-head-major                 attention/later/later-options/lse,*          lse[
later-lse-without-sink               attention/later/later-options/lse-with-sinks,*  lse[
later-empty-lse-is-plus-infinity     attention/later/later-options/spans,*        lse[
later-chunk-slides                   attention/later/later-options/chunk,*        out[
later-chunks-start-at-the-step       attention/later/later-options/chunk,*        out[
later-indices-of-the-first-head      attention/later/later-options/chosen,*       out[
later-filler-names-key-zero          attention/later/later-options/chosen,*       out[
later-indices-end-with-a-whole-tile  attention/later/later-options/chosen,*       out[
later-span-not-masked                attention/later/later-options/blocks,*       out[
later-values-are-rotated-keys        qkv/later/later-options/gemma,*              cache.v
later-values-normed-across-heads     qkv/later/later-options/normed-values,*      cache.v
later-proportional-as-partial        qkv/later/later-options/gemma,*              q[
later-temperature-off-by-one         qkv/later/later-options/tempered,*           q[
later-merge-empty-part-times-zero    merge/later/empty-parts                      NaN comes from
later-merge-two-empty-parts          merge/later/empty-parts                      NaN comes from
later-merge-without-maximum          merge/later/extreme-parts                    NaN comes from
later-merge-in-base-2                merge/later/values                           out[
""")

IN_LATENT = _table("""
latent-absorbed-scale-from-row-width  latent_attention/sample/mask-edges             elements are wrong
latent-all-keys-before-all-values     latent_attention/sample/mask-edges             elements are wrong
latent-expanded-form-forgets-context  latent_attention/sample/both-forms             call 2
latent-minus-one-is-read              latent_attention/sample/later-options/sparse,0 elements are wrong
latent-no-key-gives-nan               latent_attention/sample/later-options/many-chosen,0 NaN comes from
latent-indices-in-16-bits             latent_attention/sample/very-long-context/top_k=2048 elements are wrong
latent-unfinished-row-seen            latent_attention/sample/later-options/pooled,0 elements are wrong
latent-pooled-row-in-first-block      latent_attention/sample/later-options/pooled-across-blocks,0 elements are wrong
latent-window-one-too-wide            latent_attention/sample/later-options/window,0 elements are wrong
latent-lse-in-base-2                  latent_attention/sample/later-options/pooled,0 lse[
latent-lse-without-sink               latent_attention/sample/later-options/freed,0  lse[
latent-sum-in-16-bits                 latent_attention/sample/value-accumulation/bfloat16,* out[
latent-fp8-scale-shared               latent_attention/sample/cache-codes/fp8,split  out[
latent-one-int8-scale-for-both-parts  latent_attention/sample/cache-codes/int8,split  cache.
latent-slot-minus-one-wraps           latent_attention/sample/unstored-rows          changed where the batch
latent-masked-tile-leaves-maximum-at-zero  latent_attention/sample/crossed-extremes  query_lens=[88]
latent-unchosen-rows-times-zero       latent_attention/sample/unused-memory/sparse   NaN comes from
latent-cache-offset-overflows         latent_attention/sample/far-blocks             past element 2^31
latent-pairs-always-halves            latent_qkv/sample/positions/adjacent,*         elements are wrong
latent-rotates-first-elements         latent_qkv/sample/positions                    elements are wrong
latent-frequencies-of-whole-head      latent_qkv/sample/positions                    elements are wrong
latent-yarn-mscale-twice              latent_qkv/sample/positions/*yarn              times the expected
latent-yarn-mscale-only-on-queries    latent_qkv/sample/positions/*yarn              cache.rotary
latent-only-q-reordered               latent_qkv/sample/positions/*deinterleaved=True cache.rotary
latent-norm-spans-rotary-part         latent_qkv/sample/row-sizes                    cache.latent
latent-eps-fixed                      latent_qkv/sample/values/3                     cache.latent
""")

FAULTS = (
    REPORTED + OTHERS + ONCE_MISSED + IN_FORMATS + IN_CACHES + IN_INDEXER + IN_POOLED + IN_MIXERS + IN_LATER_OPTIONS
)
FAULTS += IN_LATENT
# These need size, or ranks.
FULL = {"row-offset-overflows"}
PARALLEL = {"shared-expert-reduced-twice", "own-all-reduce-not-declared"}
# Left out of CI to save its time. A few faults of each op stay.
EXTENDED = {fault.name for fault in IN_POOLED} - {
    "pool-groups-from-chunk-start",
    "pool-saves-only-new-tokens",
    "pooled-sink-twice",
    "hyper-one-step-more",
    "hyper-sum-misses-a-barrier",
    "hyper-row-and-column-in-22-bits",
}
EXTENDED |= {fault.name for fault in IN_LATENT} - {
    "latent-absorbed-scale-from-row-width",
    "latent-minus-one-is-read",
    "latent-masked-tile-leaves-maximum-at-zero",
    "latent-unchosen-rows-times-zero",
    "latent-cache-offset-overflows",
    "latent-pairs-always-halves",
    "latent-yarn-mscale-only-on-queries",
}
EXTENDED |= {"state-update-lost-in-a-race"}
