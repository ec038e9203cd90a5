"""Input size limits. They exceed the needs of typical studies, and are checked before any expensive computation."""

MAX_LEVELS = 30  # combinations of the z columns
MAX_ACTIONS = 50
MAX_STATES = 100  # state columns; covariates have the same limit
MAX_LABELS = 30  # labels per state; each label adds an equation and a regression term
MAX_COVARIATE_LABELS = 200
MAX_FACTOR_LEVELS = 1000  # levels of a factor in a formula, or of a variable in a saved file
MAX_DESIGN_COLUMNS = 2000
MAX_SAVED_BYTES = 512 * 2**20  # a saved fit or policy, once unpacked

# Limits for a table with rewards. The constrained search stores the states of every pair of worlds, for about 3,600
# rows and 4 features per state: 0.4 GB at this limit, in about three copies.
MAX_WORLD_COLUMNS = 3200  # levels^2 * state columns
# The multinomial model of the logged actions has a square Hessian of this order: 0.3 GB, in about four copies.
MAX_ACTION_COEFFICIENTS = 6000  # actions * (levels + 1) * (state and covariate columns + 1)

# Limits for a saved file, which is only used for prediction.
MAX_SAVED_LEVELS = 200
MAX_SAVED_ACTIONS = 200
MAX_SAVED_STATES = 500

# With fewer clusters, the between-cluster variance estimate is too imprecise for an interval.
MIN_CLUSTERS = 10

# Gaps are padded with filler rows, up to max(MAX_FILLER_ROWS, MAX_FILLER_PER_ROW * input rows).
MAX_FILLER_ROWS = 1_000_000
MAX_FILLER_PER_ROW = 10

# Computation sizes, which do not affect results.
BLOCK_ROWS = 32_768  # rows processed per block
MAX_ITERATIONS = 60  # for iterative solvers, which normally converge much earlier
MAX_DEPTH = 3  # depth of a policy's tree
MAX_STAGES = 100  # stages with a separate decision rule
MAX_CONSTANTS = 64  # combinations of one action for each stage that are compared; at least MAX_ACTIONS
