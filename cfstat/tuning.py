"""The named constants that can change a result, by area.

Read them as `tuning.NAME` at call time, so that a study can override them. reports/ablation.md measures the effect of
those for model selection and policy learning.
"""

import numpy as np

# Choosing a model
FORMULA_T_THRESHOLD = 1.0  # standard errors by which more terms must lower the held-out loss
# Standard errors required for another noise model or scale, or a first history or time term.
STRUCTURE_T_THRESHOLD = 2.0
MIN_RELATIVE_GAIN = 2e-4  # required relative reduction of the held-out loss; smaller gains only cost time and memory
ROWS_PER_COLUMN = 5  # a formula with fewer rows for each of its columns is not tried
SPLINE_DF = 8  # degrees of freedom of a spline, which is then tried with twice as many
MAX_EXPANDED_VARIABLES = 4  # variables that get spline and history terms in one response's formula
SCREENING_VARIABLE_COUNT = 8  # with more variables, splines and interactions are first screened on the residuals
SCREENING_LEVEL = 0.01  # significance level of that screening: for each spline, and for all interactions together
SAMPLE_ROWS = 40_000  # a choice that needs no more precision is made on a random sample of people with this many rows
MAX_PERIODS = 100  # calendar periods, each with about 1% of the decisions or more, to which the tolerance applies
MIN_PATTERN_ROWS = 10  # rows needed as evidence of a point mass or a deterministic rule

# Discrete responses
MAX_DISCRETE_VALUES = 30  # a column with no more values than this is discrete
BOUNDARY_MASS_SHARE = 0.02  # share of rows at the minimum or maximum that makes a column discrete
POINT_MASS_SHARE = 0.05  # share of rows in a point mass at any value that makes a column discrete
# Share of a continuous state's changes at one value; a density misplaces ranks by at most half of it.
MIN_JUMP_SHARE = 0.15
MAX_CUTPOINTS = 16  # thresholds of an ordered probit that are estimated; those between follow the marginal distribution
RANK_NODES = 7  # ranks over which a discrete counterfactual is averaged

# Testing whether the noise is independent of z; reports/independence.md measures these together
NOISE_DIFFERENCE_LIMIT = 0.08  # SDs between levels' noise; a volatility mixture of 0.1 hid a CF metric of 0.11
NOISE_TEST_LEVEL = 0.01  # above the other checks' level, since this test's variance is an upper bound
MAX_DEPENDENT_SHARE = 0.025  # share of a policy's decisions that a failed state may change: half the default tolerance
MAX_DEPENDENT_RATE_CHANGE = 0.1  # relative change allowed in one action's rate: half the four-fifths rule's margin
NOISE_MOMENTS = 4  # polynomials of the noise's normal score that are compared between levels
WITNESS_BINS = (3, 8, 32, 128)  # resolutions at which each input is binned
WITNESS_PAIRED_INPUTS = (8, 4, 2)  # leading inputs that are also binned in pairs, at the first resolutions
WITNESS_GROUP_CELLS = 16  # most cells of a partition in the regression of z on the history
WITNESS_LEVEL = 0.001  # significance at which a partition enters a fit

# Regularisation
PRIOR_PRECISION = 0.1  # prior precision of a standardised logit or probit coefficient; keeps it finite under separation
SCALE_PRIOR_PRECISION = 4.0  # prior precision of the coefficients of a probit's log scale
MAX_LOG_SCALE = 4.0  # bound on the log scale, which diverges on rows whose response is deterministic
EXTRAPOLATION_MARGIN = 0.25  # share of the response's range by which a curved fit may predict beyond it
MAX_NORMAL_SCORE = 4.0  # normal score beyond which data cannot place a rank
POOLED_ROWS = 50  # a level's own noise distribution is averaged with the pooled one, which counts as this many rows
WEIGHT_AVERAGING_DIVISOR = 5  # a network's weights are averaged over about the last one in this many of its steps

# Learning a policy
Q_KNOTS = 5  # knots of the Q function's piecewise-linear spline in each state
# Multiple of the minimum linear penalty; small nonlinearities add little value and destabilise decisions.
CURVE_RIDGE = 30
MAX_STATE_COPIES = 12  # state columns, over all worlds, that get separate splines or enter interactions
RETUNING_HORIZONS = (1, 3, 12)  # horizons at which Q iteration chooses its penalties anew
# errors below this share of a response's spread are mostly misfit, and no reason to read the past
MIN_RELATIVE_ERROR = 0.25
MIN_SUPPORT_PROBABILITY = 0.02  # logged probability below which an action may be excluded as unsupported
MIN_SUPPORT_ROWS = 300  # expected number of logged decisions from which an action is supported at any probability
TREE_BINS = 100  # quantiles of a column at which a tree may split
MIN_PROPENSITY = 0.05  # lower bound on the propensity in doubly robust Q values

# Checking for proxies
# Significance level for a gap in action rates over all steps; the per-step tests share half of this level.
PROXY_LEVEL = 0.02

# Estimating a value; reports/calibration.md measures these together
NUISANCE_FOLDS = (10, 4)  # cross-fitting folds with few coefficients, and with many
POLICY_FOLDS = 3  # a learned policy is relearned without each
# The covariance between 3 folds' scores, over the variance of in-sample less out-of-fold scores. For a threshold rule
# whose cut has the error N(0, s^2), these are s sqrt(3 / (8 pi)) and s / sqrt(pi). reports/values.md has the coverage.
LEARNING_VARIANCE_SHARE = 0.6
VALUE_SAMPLE_ROWS = 20_000  # rows on which the features of the nuisance models are screened
MIN_FEATURE_CHI_SQUARE = 2.0  # chi-square of a feature group's shrunken fit; about 1.9 standard errors for one feature
MAX_CROSSED_FEATURES = 60  # products of z with the lines, or with the curves; if there would be more, there are none
MAX_LOGIT_ROWS = 100_000  # rows on which a propensity or an observation probability is fitted
AUDIT_EFFECT_ROWS = 100_000  # rows on which an audit projects the actions' effects; standard errors are near 0.01 SD
MIN_OBSERVED = 0.02  # floor on the probability that an action, a reward or a visit is observed
# Ratio of the mean squares of cumulative and one-step weights; a 1:1 trial reaches it at 4 steps.
MAX_VARIANCE_INFLATION = 2.5
MAX_RATIO_MEAN_SQUARE = 5.0  # given the history, of a marginalised weight's one-step ratio: a propensity of 0.2
# Share of Q's ridge penalty that marginalised weights use, so that they correct Q's shrinkage.
BALANCE_PENALTY_SHARE = 0.5
MIN_BALANCE_PENALTY = 0.5  # constant added to the balance penalty, in features per effective row
MIN_SUPPORTED_PROPENSITY = 0.005  # propensity below which an action counts as never taken at a history
MAX_UNSUPPORTED = 0.1  # share of a policy's decisions outside the support, beyond which its value is in doubt

# The evaluation model
EVALUATION_THRESHOLD_SCALE = 0.5  # share of the evidence that a policy's model needs for a more flexible choice
EVALUATION_SMOOTHING = 0.25  # share of the best smoothing penalty, since the bootstrap shows variance but not bias
EVALUATION_FOLDS = 2  # cross-fitting folds of a flexible learner, which is refitted in every replicate

# Checks: the p-values, after Bonferroni's correction, below which a large deviation fails or warns
CHECK_FAILURE_LEVEL = 0.002
CHECK_WARNING_LEVEL = 0.01

# Measuring fairness; reports/cumulative.md measures the coverage
REPLICATE_ROWS = (1200, 10_000)  # least and most rows that are simulated under one refit, with two levels

# Bounding a policy; reports/bounded.md measures these together
BOUND_MARGIN = 2.4  # standard deviations over refits: 2.05 for an audit's upper end, the rest for its seed and ours
# The cumulative metric is certified on fewer refits and on sampled people, so two runs' upper ends differ by about 0.7
# standard deviations. reports/cumulative.md measures how often an audit with another seed agrees.
CUMULATIVE_BOUND_MARGIN = 3.0
GAIN_T_THRESHOLD = 1.0  # standard errors of gain or advantage over the best constant; see reports/values.md for noise
SOFTMAX_TEMPERATURE = 0.15  # temperature of the smoothed decisions in the search, as a share of the scores' spread
SEARCH_RIDGE = (0.002, 0.3)  # ridge penalties on a searched score's standardised linear and spline terms

# Input validation. tests/data/test_terminal.py and tests/data/test_propensity.py measure false alarms and power.
CONTINUATION_DISCOUNT = 0.9  # discount factor of the rewards that a terminal event forgoes; the default gamma
CONTINUATION_QUANTILES = (0.05, 0.2, 0.5)  # quantiles of predicted later rewards that define the tested subgroups
CONTINUATION_Z = 3.0  # standard errors by which a subgroup's later rewards must be negative
PROPENSITY_FALSE_ALARM_RATE = 1e-4  # nominal probability of rejecting one valid table
PROPENSITY_WEIGHT_MARGIN = 0.1  # accepted excess of a mean inverse-probability weight over 1, as from rounding
PROPENSITY_SHARE_MARGIN = 0.02  # accepted difference between an action's share and its stated probability

# New tables. tests/policies/test_history_validation.py measures false alarms and power.
ENTRY_MIN_DIFFERENCE = 0.15  # difference between the shares of first and later training rows that meet a condition
ENTRY_Z = 4.0  # standard errors that this difference must also exceed
ENTRY_MARGIN = 0.25  # fraction of that difference by which new first rows may depart from the training ones
ENTRY_FALSE_ALARM_RATE = 1e-4  # nominal probability of rejecting one valid table
TREND_PERSISTENCE = 0.5  # share of its growth that a gap keeps after 20 steps if it is a trend: a root above 0.966
TREND_TOLERANCE = 0.25  # residual standard deviations by which such a gap may be extrapolated
SEARCH_REPLICATES = 24  # refits against which scores are searched
SEARCH_ROWS = 1200  # rows simulated under each search refit
SEARCH_ENTRIES = 1_500_000  # feature entries over all search refits, which bounds the search's time
SEARCH_WORLDS = 4  # worlds per search refit, taken from the worst pairs; certification uses all worlds
BUDGET_ROUNDS = 4  # simulations along a rule's own actions in which its budget is tightened
SCREENING_REPLICATES = 15  # certification refits after which clear cases are settled
MAX_CERTIFICATION_REPLICATES = 100
UNDECIDED_METRIC = (0.7, 1.4)  # multiples of the tolerance outside which more refits would not change the answer
MAX_PREDICTED_METRIC = 1.1  # multiple of the tolerance: a candidate predicted to exceed it is not simulated
RATE_GAP_EVIDENCE = 0.85  # share of the critical value for a gap in rates that a later audit's seed might complete
STABILITY_REPLICATES = 2  # bootstrap relearnings behind `Policy.stability`
FRONTIER_SHARES = (0.15, 0.35, 0.6, 0.8)  # the frontier's targets, as shares of the unbounded rule's CF metric

# Input validation: limits on sample size
MIN_GROUP_SIZE = 10  # people that a level of z needs
MIN_CELL_SIZE = 5  # people behind any reported statistic
MIN_SUBSAMPLE_PEOPLE = 10  # people of each level of z in a subsample

# Input validation: implausible values. tests/data/test_domain.py and test_missing_values.py check that these reject
# gross errors and sentinels, and accept heavy-tailed, skewed and top-coded columns.
TAIL_PEOPLE = 50  # largest per-person maxima from which a column's tail is estimated
MIN_TOTAL_TERMS = 10  # terms needed to detect a total; a few small counts can add up to the last by chance
TOTAL_RELATIVE_TOLERANCE = 1e-3  # relative error within which a value equals the sum of those terms
DOMAIN_FALSE_REJECTION_RATE = 1e-5  # probability that a person exceeds a bound, under a power-law tail
# False rejection rate for sentinels such as 999, which a value must also equal exactly.
DOMAIN_FALSE_SENTINEL_RATE = 1e-3
DOMAIN_MIN_MARGIN = 4  # minimum distance of a bound from the training values, in training ranges
DOMAIN_MIN_COUNT_RANGE = 10  # a count observed in 0..2 may reach 14; does not apply to binary columns
DOMAIN_GROWTH_Z = 3  # standard errors of outward drift above which a state is treated as growing
ENROLMENT_QUANTILE = 0.9  # quantile of the entry times that defines the enrolment period
ENTRY_QUANTILES = np.linspace(0, 1, 11)  # quantiles of a column's first values that are candidate thresholds
SENTINEL_MIN_VALUES = 20  # minimum number of other values needed to measure a gap
SENTINEL_MIN_GAP = 0.5  # minimum gap to the other values, in units of their range; about 0 for a top code
SENTINEL_DECISIVE_GAP = 10  # a gap this large marks a sentinel regardless of the tail
SENTINEL_TAIL_LEVEL = 0.01  # significance level of the test against the column's estimated tail
SENTINEL_MIN_PEOPLE = 3  # minimum number of people with the value 9, since a small count can reach 9
MAX_WEEKEND_ROW_RATE = 0.05  # weekend rows per skipped weekend, below which they are treated as errors
TABLE_OVERLAP_Z = 4.0  # standard errors above which a table shares decisions with the training table

# Formulas and learners
LINEAR_TERM_MARGIN = 3.0  # extrapolation allowed on each side for linear growth, as a multiple of the training range
NONLINEAR_TERM_MARGIN = 0.25  # the same limit for nonlinear growth
SMOOTHING_GRID = 2.0 ** np.arange(-14, 20)  # penalty strengths for bend(), from almost unpenalised to linear
RIDGE_MIN_VARIANCE = 0.01  # floor on the variance used for scaling, so that near-constant features are not amplified
Q_CONVERGENCE_TOLERANCE = 1e-3  # convergence threshold of Q iteration, in standard deviations of the reward
MAX_LEARNING_GAMMA = 0.99  # stands in for gamma=1, under which Q iteration would not converge

# Fitting transition models
MAX_ORDERED_VALUES = 200  # support size of an ordered probit; a larger support is approximated by quantiles
MIN_LOG_PROBABILITY = -20.0  # floor on a row's log likelihood, so that a single row cannot decide between models
QUANTILE_FIT_ITERATIONS = 3  # per alternating fit; a bootstrap replicate runs one further iteration
COEFFICIENT_REPLICATES = 100  # bootstrap replicates behind the standard errors of a coefficient table
MIN_IMPUTATION_PATHS = 6  # simulated paths through a run of missing states, in a large table
MAX_IMPUTATION_PATHS = 24  # the same in a small table
TREND_PROBE_STEPS = 20  # a gap's growth is compared over two consecutive periods of this length
TREND_TIME_OFFSETS = np.r_[0:8, 2 ** np.arange(3, 13)]  # steps after the last training time at which a probe ends

# Checking transition models
RESIDUAL_CHECK_ROWS = 120_000  # rows sampled for the residual checks
RESIDUAL_BIN_COUNT = 6  # bins of a variable against which residuals are tested
RESIDUAL_PAIRED_VARIABLES = 6  # maximum number of states, and of covariates, that are binned in pairs
NOISE_TEST_MAX_SCORE = 2.5  # normal score at which the noise is clipped
NOISE_TEST_REBUILT_ROWS = 800_000  # rows that the independence test rebuilds, over all worlds
# People of the other levels for each person of the tested level, so the cost is linear in the rows.
NOISE_TEST_CONTROL_RATIO = 4

# Fairness intervals, paths and flips
REFITS_PER_SAMPLE = 5  # refits that share one sample of people, and so one simulation of the best fit
# Floor on the factor that rescales replicates; a smaller one would rest on the difference of two similar variances.
MIN_REPLICATE_SCALE = 0.5
FLIP_REPLICATES = 20  # bootstrap replicates behind the table of flipped decisions
MAX_PATH_REPLICATES = 40  # bootstrap replicates behind the path-specific metrics
MIN_PATH_ROWS = 500  # rows in each of those replicates
MIN_WORLD_TABLE_ROWS = 6000  # row budget of one replicate's worlds in a small table, for two levels and a few states
MAX_WORLD_TABLE_ROWS = 60_000  # the same in a large table
# Share of decisions that may change by rounding, since a network's output can depend on the batch.
INTERFERENCE_TOLERANCE = 0.002

# Value estimators
VALUE_SUBSAMPLE_ROWS = 100_000  # least number of rows in a stratified subsample of a large table
VALUE_SUBSAMPLE_PEOPLE = 300  # least number of people of each level in that subsample
MIN_FOLLOWED_SHARE = 0.02  # share of people who reach a step, below which its value rests on extrapolation
# Of a standardised coefficient: a few missing values cannot be fitted one by one, and a hundred outweigh it.
OBSERVATION_PRIOR_PRECISION = 4.0
RANDOM_EFFECT_ITERATIONS = 25  # EM iterations for a person's random effect
RANDOM_EFFECT_MIN_VARIANCE = 0.01  # lower bound on the noise variance of standardised rewards
ROLLOUT_TRAINING_WEIGHT = 0.02  # weight of the other folds in a fold's model, which keeps that model identified
MAX_ROLLOUTS = 16  # per person, for a reported value
MAX_SEARCH_ROLLOUTS = 3  # per person, for a value by which a search compares candidates
Q_TUNING_STEPS = 4  # the continuation's penalties are tuned for the value of this many remaining steps
SUPPORT_RANGE_MARGIN = 0.1  # beyond the logged range of a state, in its standard deviations
MAX_COEFFICIENTS_FOR_MANY_FOLDS = 200  # up to this count, the first of NUISANCE_FOLDS applies
MAX_ACTIONS_WITH_HISTORY = 8  # with more actions, there is no summary of the past for each action
ESTIMATOR_DISAGREEMENT_LEVEL = 0.002  # significance at which value estimators disagree; as for a check

# Candidate rules. Saved files record candidate indices, which the lengths of the next four tuples define.
# Shares of the Q function's non-fallback decisions that the shifted rules retain.
RETAINED_SHARES = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.64, 0.58, 0.52, 0.46, 0.4, 0.32, 0.24, 0.16, 0.1, 0.05, 0.02)
TAIL_RETAINED_SHARES = (0.85, 0.7, 0.55, 0.4, 0.25, 0.1)  # the same for the last optimised score rule
# Multiples of the tolerance at which optimised scores are interpolated.
SCORE_MULTIPLES = (2.1, 1.9, 1.7, 1.55, 1.42, 1.3, 1.2, 1.1, 1.0, 0.92, 0.85, 0.76, 0.67, 0.58, 0.5)
# Multiples of the tolerance at which trees are fitted. They apply to the metric's root mean square, which ranges from
# under half to nearly all of its upper limit.
TREE_MULTIPLES = (2.0, 1.4, *np.geomspace(1.1, 0.3, 14), 0.22, 0.15)
OPTIMISED_MULTIPLES = (0.5, 0.85, 1.3, 2.1)  # multiples of the tolerance at which scores are optimised
NO_SEARCH_FRACTION = 0.75  # no search is run if the unbounded rule is within this fraction of the tolerance
SEARCH_ITERATIONS = 24  # per starting point; half as many when warm-started from a neighbouring target
# Penalty on a CF metric above its target; the solution then exceeds the target by about 5%.
SEARCH_PENALTY_WEIGHT = 10.0
SEARCH_SHIFTS = (0.0, 0.3, 0.6, 1.0, 1.5)  # shifts of the fallback action's score, in standard deviations
TREE_THRESHOLD_SWEEPS = 4  # passes of coordinate ascent over a tree's thresholds

# Certifying a candidate and testing its gain
MIN_CERTIFICATION_REPLICATES = 40  # the least number that has a 97.5th percentile
CERTIFICATION_LEVEL = 0.95  # confidence level of a candidate's CF metric and rate gaps
NEGLIGIBLE_GAIN_SHARE = 0.01  # share of a value's standard error below which a gain over a constant is ignored
GAIN_TEST_LEVEL = 0.05  # one-sided, of a test of values

# Diagnostics: data and logged behaviour
SMALL_GROUP_SIZE = 30  # people in a level below which the check of group sizes warns
MIN_ACTION_DECISIONS = 10  # decisions with a common action in a level, below which the coverage check fails
RARE_ACTION_SHARE = 0.01  # share of all decisions below which an action is not common
COVERAGE_MIN_PROBABILITY = 0.005  # an action with a lower logged probability is unsupported
# An error of this size in one group's action probabilities can hide a CF metric equal to the default tolerance.
BEHAVIOUR_MAX_ERROR = 0.05
BEHAVIOUR_PAIRED_COLUMNS = 10  # columns that are tested in pairs
BEHAVIOUR_TESTED_ACTIONS = 4  # the most frequent actions, whose residuals are tested
BEHAVIOUR_REWARD_PAIRS = 6  # columns that are each paired with the last reward

# Diagnostics: policies and values
POLICY_CHECK_ROWS = 60_000  # rows sampled for the checks of policies
NEAR_CONSTANT_SHARE = 0.98  # share of decisions with one action at or above which a policy counts as constant
MAX_UNDETECTED_SHARE = 0.025  # share of decisions that missing states may change: half the default tolerance
# Effective sample size under a policy's importance weights, as a share of the decisions.
OVERLAP_MIN_EFFECTIVE_SHARE = 0.02
OVERLAP_MAX_UNSUPPORTED_SHARE = 0.1  # share of a policy's decisions that may have an unsupported action
VALUE_CHECK_REPLICATES = 40  # bootstrap replicates in the check of values
VALUE_CHECK_MIN_OBSERVED_SHARE = 0.9  # share of observed rewards below which the logged-value check can only warn

# Diagnostics: proxies, hidden bias and sensitivity
PROXY_MIN_DONORS = 5000  # people sampled from a table with long follow-up,
PROXY_MAX_ROWS = 500_000  # up to this many rows
PROXY_MAX_PERMUTATIONS = 4  # permutations of the donors in a small table
PROXY_LAST_TESTED_STEP = 30  # later steps are tested together with this one
PROXY_ATTRIBUTION_LEVEL = 0.05  # significance level of the tests that choose which columns a failure names
PROXY_UPPER_LIMIT_Z = 1.96  # standard errors added to a gap before it is compared with the tolerance
HIDDEN_BIAS_ROWS = 10_000  # larger tables are subsampled, which estimates a bias to within a few percent
SENSITIVITY_REPLICATES = 10  # bootstrap replicates under each alternative evaluation model
SENSITIVITY_FIT_ROWS = 30_000  # rows on which those models are fitted
SENSITIVITY_REFIT_ROWS = 600  # rows simulated under each of their refits
SENSITIVITY_SPLINE_DF = 4  # degrees of freedom of a spline in the sensitivity models
EFFECT_ERROR_ROWS = 1500  # rows simulated under each assumed error in the effect of z
EFFECT_ERRORS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.9, 2.0)  # those assumed errors, in SDs of the noise

# Drift and monitoring
DRIFT_MIN_GROUP_SIZE = 20  # per group and table; with fewer, the t approximation is inaccurate in its tails
# Training people of a group who received an action, below which that action is not tested.
DRIFT_MIN_PEOPLE_PER_ACTION = 10
DRIFT_JACKKNIFE_FOLDS = 50  # enough degrees of freedom that a test loses little power
DRIFT_LINEAR_RIDGE = 1.0  # penalty on linear terms, in rows, which only ensures a unique solution
# Penalties on flexible terms, in rows. Unpenalised ones reduce power and omitted ones cause bias, so cross-validation
# selects among these.
DRIFT_NONLINEAR_RIDGES = (2.0, 32.0, 1024.0)
# Floor on the unit of a shift, as a share of the state's SD. With a smaller unit, the regression's misspecification
# would be reported as drift.
DRIFT_MIN_NOISE_SHARE = 0.5
MONITORING_WARNING_FACTOR = 3  # the multiple of the significance level below which a check warns
# Share of overridden decisions above which a check warns that the logs may be another policy's.
MAX_OVERRIDE_SHARE = 0.5
# Study design.
DESIGN_FALSE_ALARM_RATE = 1e-4  # probability of inferring fixed arms or stage action sets from independent actions
MIN_FIXED_ARM_PEOPLE = 20  # people with repeated decisions; no change among them excludes 15% switchers at the 5% level
