"""Compare design matrices with patsy and with independently computed bases."""

import copy
import pickle
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import numpy as np
import patsy
import pytest
from scipy.interpolate import BSpline, CubicSpline
from scipy.stats import norm

from cfstat.core.errors import DataError, FormulaError
from cfstat.data.schema import Variable
from cfstat.data.trajectories import MISSING_CODE
from cfstat.formula import (
    build_design,
    evaluate_rule,
    extract_right_side,
    format_formula,
    format_group_term,
    list_rule_variables,
    quote_name,
    split_formulas,
)
from tests.formula_batches import (
    BATCH,
    SCHEMA,
    TABLE,
    assert_close,
    build_matrix,
    decode_batch,
    make_batch,
    replace_states,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    "rhs",
    [
        "1",
        "pain",
        "pain * care + sex",
        "(pain + sleep) * care * sex",
        "0 + care:sex + pain:care",
        "care:sex:race",
        "pain + ward - 1",
        "-1 + smokes * pain",
        "smokes * care + grade",
        "pain:smokes + sleep:ward:site",
        "(pain + sleep + care + sex + ward) ** 3",
        "(sex + care) / (pain + age)",
        "pain * sleep * age - pain:sleep",
        "C(week) + C(care):pain + C(sex)",
        "I(pain ** 2) + np.log(sleep):sex + np.exp(pain / 3) + week",
        "I(pain > 0) * care + center(age)",
        'I(pain * (sex == "F")) + I(sleep * (care != "no"))',
        "np.where(pain > 0, sleep, 2) + np.maximum(pain, 0)",
    ],
)
@pytest.mark.parametrize("row_count", [200, 9000])
def test_design_matrix_matches_patsy(rhs, row_count):
    observations = make_batch(row_count)
    design = build_design(rhs, SCHEMA, observations)
    expected = patsy.dmatrix(rhs, decode_batch(observations))
    assert list(design.names) == expected.design_info.column_names
    assert_close(design.build_matrix(observations), expected)
    basis = design.evaluate_basis(observations)
    assert basis.flags.c_contiguous and basis.dtype == np.float64
    assert_close(basis[design.basis_index].T * design.cell_weights[design.compute_cell_index(observations)], expected)
    assert_close(design.build_matrix(observations.take(np.array([7]))), expected[7:8])
    assert design.build_matrix(observations.take(np.arange(0))).shape == (0, len(design.names))


ALL_PREDICTORS = "pain + sleep + dose + smokes + grade + ward + age + site + care + sex + race"


@pytest.mark.parametrize(
    ("r_formula", "patsy_formula"),
    [
        (".", ALL_PREDICTORS),
        (".^2", f"({ALL_PREDICTORS})**2"),
        (". * sex", f"({ALL_PREDICTORS}) * sex"),
        (". - pain", f"{ALL_PREDICTORS} - pain"),
        ("week + . - pain", f"week + {ALL_PREDICTORS} - pain"),
        ("I(-pain^2 + 2^-1 * dose^3)", "I(-(pain**2) + 0.5 * dose**3)"),
        ("I(sleep^2^0.5 - pain - 1)", "I(sleep**(2**0.5) - pain - 1)"),
        ("factor(dose) + as.factor(grade)", "C(dose) + C(grade)"),
        ("(pain > 0 & !dose == 8 | sleep < 2)", "I(((pain > 0) & (dose != 8)) | (sleep < 2))"),
        ("I(ward %in% c('a', 'c')) + I(dose %in% c(0, 16))", "I(ward != 'b') + I(dose.isin([0, 16]))"),
        ("I(grade >= 'mid') + I('mid' < grade)", "I(grade >= 1) + I(grade > 1)"),
        ("scale(pain) + log(sleep, 2) + I(week %% 2)", "standardize(pain, ddof=1) + np.log2(sleep) + I(week % 2)"),
        ("ifelse(pain > 0, log(pain), 0)", "I(np.log(pain.abs()) * (pain > 0))"),
        ("pmin(pain, sleep, 1) + sin(2 * pi * week / 5)", "I(pain.clip(upper=1)) + np.sin(2 * np.pi * week / 5)"),
        ("poly(pain, 3, raw=TRUE)", "pain + I(pain**2) + I(pain**3)"),
        ("poly(pain, age, degree=2, raw=T)", "pain + I(pain**2) + age + I(pain * age) + I(age**2)"),
        ("as.numeric(care)", "I(1 * (care == 'some') + 2 * (care == 'yes'))"),
        ("interaction(sex, race) * pain", "C(sex + race) * pain"),
        ("interaction(ward, care)", "C(care + ward)"),
        ("interaction(sex, care)", "C(care + sex)"),
    ],
)
def test_r_syntax_matches_patsy_equivalent(r_formula, patsy_formula):
    design = build_design(r_formula, SCHEMA, BATCH)
    assert_close(design.build_matrix(BATCH), patsy.dmatrix(patsy_formula, TABLE))
    assert build_design(design.formula, SCHEMA, BATCH).names == design.names
    design.validate()


def test_basis_excludes_action_and_z():
    design = build_design(f"(pain + sleep) * care * {format_group_term(SCHEMA)}", SCHEMA, BATCH)
    assert design.evaluate_basis(BATCH).shape == (3, 300) and design.cell_weights.shape == (15, 45)
    assert "interaction(sex, race)[T.M, p]" in design.names
    assert design.variables == ("pain", "sleep", "care", "sex", "race") and design.uses_z
    assert not build_design("pain + sex - sex", SCHEMA, BATCH).uses_z


def test_design_without_action_rejects_action_terms():
    observations = BATCH.replace_fields(action=np.full(300, MISSING_CODE))
    design = build_design(".", SCHEMA, observations, with_action=False)
    assert_close(design.build_matrix(observations), patsy.dmatrix(ALL_PREDICTORS.replace("care + ", ""), TABLE))
    assert (design.compute_cell_index(observations) == observations.z).all()
    with pytest.raises(FormulaError, match="care is the action"):
        build_design("I(care == 'no')", SCHEMA, observations, with_action=False)


def test_column_names_preserve_label_types():
    for actions, name in [((0, 1, 5), "1"), ((0.0, 1.0, 5.0), "1.0"), ((False, True, 5), "True")]:
        design = build_design("care + as.numeric(care)", replace(SCHEMA, actions=actions), BATCH)
        assert design.names[1] == f"care[T.{name}]"
        assert_close(design.build_matrix(BATCH)[:, -1], np.array([0, 1, 5])[BATCH.action])


def test_fractional_codes_are_interpolated_or_rounded():
    new_batch = replace_states(smokes=[0.25, 1.5], grade=[0.4, 1.6], dose=[-50, 13])
    assert_close(build_matrix("smokes + grade", test_frame=new_batch), [[1, 0.25, 0.4], [1, 1.5, 1.6]])
    assert_close(build_matrix("0 + smokes", test_frame=new_batch), [[0.75, 0.25], [-0.5, 1.5]])
    assert_close(build_matrix("0 + factor(grade)", test_frame=new_batch), np.eye(3)[[0, 2]])
    assert_close(build_matrix("0 + factor(dose)", test_frame=new_batch), np.eye(5)[[0, 2]])


@pytest.mark.parametrize("df", [1, 2, 3, 8])
@pytest.mark.parametrize("transform", [lambda x: x, lambda x: 5000 + x, lambda x: np.exp(3 * x)])
def test_ns_spans_the_natural_splines(df, transform):
    x = transform(BATCH.state[:, 0])
    grid = np.concatenate([x, np.linspace(x.min() - 2 * np.ptp(x), x.max() + 2 * np.ptp(x), 50)])
    actual = build_matrix(f"ns(pain, {df})", replace_states(pain=x), replace_states(make_batch(350), pain=grid))
    cardinal = CubicSpline(np.quantile(x, np.linspace(0, 1, df + 1)), np.eye(df + 1), bc_type="natural")
    clipped_grid = grid.clip(x.min(), x.max())
    expected = cardinal(clipped_grid) + (grid - clipped_grid)[:, None] * cardinal(clipped_grid, 1)
    assert actual.shape == expected.shape and np.linalg.cond(actual[:300]) < 1e3
    assert_close(
        actual @ np.linalg.lstsq(actual, expected, rcond=None)[0] / abs(expected).max(),
        expected / abs(expected).max(),
        1e-8,
    )


def test_ns_is_the_projected_b_spline_basis():
    x = BATCH.state[:, 0]
    knots = np.quantile(x, [0, 0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1, 1])
    splines = BSpline(knots, np.eye(7)[:, 1:], 3)
    projection = np.linalg.qr(splines(knots[[0, -1]], 2).T, mode="complete")[0][:, 2:]
    assert_close(build_matrix("0 + ns(pain, df=4)"), splines(x) @ projection)


@pytest.mark.parametrize("df", [2, 3, 4, 8])
def test_linear_term_and_bend_span_natural_spline(df):
    extrapolation_batch = replace_states(pain=4 * BATCH.state[:, 0])
    actual = build_matrix(f"pain + bend(pain, {df})", test_frame=extrapolation_batch)
    expected = build_matrix(f"ns(pain, {df})", test_frame=extrapolation_batch)
    assert actual.shape == expected.shape
    assert_close(actual @ np.linalg.lstsq(actual, expected, rcond=None)[0], expected)
    for rhs in (f"bend(pain, {df})", f"ns(pain, {df})"):
        for scale_factor in (1e-3, 0.7, 3, 1e4):
            assert_close(build_matrix(rhs, replace_states(pain=scale_factor * BATCH.state[:, 0])), build_matrix(rhs))
    assert_close(build_matrix(f"0 + bend(pain, {df})", replace_states(pain=np.arange(100) < 5)), np.zeros((100, 1)))


def test_bases_reduce_rank_for_binary_and_constant_input():
    for rhs in ("ns(pain, 5)", "poly(pain, 4)", "normal(pain)", "scale(pain)"):
        binary = build_matrix(rhs, replace_states(pain=np.arange(100) < 13))
        assert binary.shape[1] == np.linalg.matrix_rank(binary) == 2
        assert_close(build_matrix(rhs, replace_states(pain=np.full(30, 0.1)), BATCH)[:, 1:], np.zeros((300, 1)))


def test_poly_is_orthonormal_far_from_zero():
    x = BATCH.state[:, 0]
    q, r = np.linalg.qr(np.vander(x, 6, increasing=True))
    assert_close(build_matrix("poly(pain, 5)", replace_states(pain=x + 5000)), q * np.sign(np.diag(r)) * 300**0.5, 1e-8)
    pain_basis = build_matrix("0 + poly(pain, 2)").T
    age_basis = build_matrix("0 + poly(age, 2)").T
    assert_close(
        build_matrix("0 + poly(pain, age, degree=2)").T,
        [pain_basis[0], pain_basis[1], age_basis[0], pain_basis[0] * age_basis[0], age_basis[1]],
    )


def test_normal_inverts_monotone_transform_at_any_scale():
    scores = norm.ppf((np.arange(2000) + 0.5) / 2000)
    observations = replace_states(make_batch(2000), pain=np.exp(scores))
    actual = build_matrix("0 + normal(pain)", observations)[:, 0]
    assert (np.diff(actual) > 0).all() and abs(actual - scores)[abs(scores) < 2.2].max() < 0.02
    rescaled = replace_states(observations, pain=7 + 1000 * np.exp(scores))
    assert_close(build_matrix("ns(normal(pain), 3)", rescaled), build_matrix("ns(normal(pain), 3)", observations))
    tails = build_matrix("0 + normal(pain)", observations, replace_states(pain=[-1e9, -20, -10, 0]))[:, 0]
    assert tails[0] > -30 and tails[2] - tails[1] == pytest.approx(tails[3] - tails[2]) and tails[2] > tails[1]


def test_inputs_are_clamped_near_training_range():
    training_batch = replace_states(pain=[1, 3, 5])
    new_batch = replace_states(pain=[-1e300, -2, 0.5, 5.5, 1e300])
    assert_close(build_matrix("0 + pain", training_batch, new_batch)[:, 0], [-11, -2, 0.5, 5.5, 17])
    assert_close(build_matrix("0 + I(pain^2)", training_batch, new_batch)[:, 0], [0, 0, 0.25, 30.25, 36])
    assert_close(build_matrix("0 + log(pain)", training_batch, new_batch)[:, 0], np.log([1, 1, 0.5, 5.5, 6]))
    assert_close(build_matrix("0 + week", test_frame=replace(new_batch, time=np.full(5, 99.0))), 20)
    assert_close(build_matrix("0 + age", test_frame=replace(new_batch, covariates=np.full((5, 2), 999.0))), 999)


def test_matrix_is_finite_at_singularities_and_overflow():
    assert_close(
        build_matrix("0 + I(1 / pain)", replace_states(pain=[-1, 4]), replace_states(pain=[0, 2]))[:, 0], [-0.375, 0.5]
    )
    overflow_batch = replace(BATCH, covariates=np.full((300, 2), 1e308))
    assert np.isfinite(
        build_matrix("age:sleep + exp(age) + ns(age, 3):poly(age, 3) + site", test_frame=overflow_batch)
    ).all()


def test_missing_state_propagates_nan():
    for rhs in ("pain", "log(pain + 9)", "ns(pain, 3)", "I(pain > 0)", "factor(sign(pain))", "normal(pain)"):
        actual = build_matrix(f"0 + {rhs}", test_frame=replace_states(pain=[np.nan, 1]))
        assert np.isnan(actual[0]).all() and np.isfinite(actual[1]).all()


@pytest.mark.parametrize("term", ["log(pain)", "ns(log(pain), 3)", "I(log(pain) > 0)", "factor(sqrt(pain))"])
def test_build_design_rejects_non_finite_term(term):
    with pytest.raises(FormulaError) as error:
        build_matrix(f"sleep + {term}")
    assert f"{term} is not finite in {(TABLE.pain < 0).sum()} of 300 rows" in str(error.value)


def test_build_design_rejects_empty_frame():
    with pytest.raises(DataError, match="no complete rows"):
        build_matrix("pain", BATCH.take(np.arange(0)))


def copy_plain_data(value):
    """Deep-copy `value`, asserting that it holds only dataclasses, tuples, scalars and arrays without a row axis."""
    if is_dataclass(value):
        return type(value)(**{field.name: copy_plain_data(getattr(value, field.name)) for field in fields(value)})
    if isinstance(value, tuple):
        return tuple(map(copy_plain_data, value))
    if isinstance(value, np.ndarray):
        assert value.dtype.kind in "if" and 300 not in value.shape
        return value.copy()
    assert value is None or type(value) in (str, int, float, bool)
    return value


def test_design_round_trips_as_plain_data():
    design = build_design("ns(normal(pain), 3) * care + poly(sleep, age, degree=2) + factor(dose)", SCHEMA, BATCH)
    new_batch = make_batch(40, seed=1)
    expected = design.build_matrix(new_batch)
    for clone in (pickle.loads(pickle.dumps(design)), copy.deepcopy(design), copy_plain_data(design)):
        clone.validate()
        assert (clone.build_matrix(new_batch) == expected).all()


def test_validate_rejects_modified_design():
    design = build_design("ns(pain, 3) * care", SCHEMA, BATCH)
    disallowed_design = replace(design, factors=(replace(design.factors[0], text="print(pain)"),))
    with pytest.raises(FormulaError, match=r"print\(\) cannot be used"):
        disallowed_design.evaluate_basis(BATCH)
    changes = {
        "formula": "print(pain)",
        "factors": disallowed_design.factors,
        "transform_states": (),
        "variables": (),
        "products": design.products + 9,
        "basis_index": design.basis_index - 1,
        "cell_weights": design.cell_weights[:2],
        "ranges": design.ranges * np.nan,
    }
    for name, value in changes.items():
        with pytest.raises(FormulaError):
            replace(design, **{name: value}).validate()


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("pain^2", "I(pain^2)"),
        ("sleep + pain**2", "I(pain ** 2)"),
        ("pain / 2", "I(pain / 2)"),
        ("2 * pain", "I(2 * x)"),
        ("(pain - 1):sex", "For arithmetic"),
        ("pain - sleep", "I(x - sleep)"),
        ("sleep + pain > 0", "outside I()"),
        ("I(pain - pain.mean())", "center(x)"),
        ("I(pain - mean(pain))", "center(x)"),
        ("bs(pain, df=2)", "at least 3"),
        ("s(pain)", "ns(x, 4)"),
        ("shift(pain)", "lag(x)"),
        ("pain + (1 | patient)", "random effect"),
        ("offset(pain)", "no offsets"),
        ("Pain", "Did you mean pain?"),
        ("sqr(pain)", "Did you mean sqrt()?"),
        ("relief", "reward column"),
        ("patient", "id column"),
        ("I(sex == F)", 'label "F"'),
        ("I(sex == 'f')", "no label 'f'"),
        ("I(sex * pain)", "as.numeric(sex)"),
        ("I(ward < 'b')", "no order"),
        ("I(0 < pain < 1)", "chains"),
        ("C(sex, Treatment('m'))", "no level 'm'"),
        ("C(sex, levels=['M'])", "each level once"),
        ("C(sex, Total)", "not a contrast"),
        ("ns(pain)", "df=3"),
        ("poly(pain, 1e9)", "from 1 to 20"),
        ("poly(., 2)", "one by one"),
        ("log(ns(pain, 2))", "expands to design columns"),
        ("I(pain^9^9^9)", "not finite"),
        ("0", "no terms"),
        ("", "empty"),
        ("pain +", "ends unexpectedly"),
        ("`pain", "never closed"),
        ("lead(pain) ~ pain", "one-sided"),
        (".^20", "limit"),
        ("ns(pain, 50):ns(sleep, 50)", "2,000 columns"),
        ("interaction(pain, sleep, age)", "2,000 columns"),
        pytest.param(":".join(f"I(pain > {j})" for j in range(30)), "crosses 30 factors", id="crossed"),
        pytest.param("(" * 5000 + "pain" + ")" * 5000, "nested", id="deep"),
        pytest.param("pain" + ":pain" * 5000, "nested", id="chain"),
        pytest.param("." + " + ." * 20_000, "too many terms", id="dots"),
        pytest.param("pain + " * 20_000, "characters", id="long"),
    ],
)
def test_invalid_formula_raises_descriptive_error(rhs, message):
    with pytest.raises(FormulaError) as error:
        build_matrix(rhs)
    assert message in str(error.value)


def test_build_design_accepts_max_state_count():
    schema = replace(SCHEMA, states=tuple(Variable(f"x{j}") for j in range(500)))
    observations = BATCH.replace_fields(state=np.random.default_rng(0).normal(size=(300, 500)))
    design = build_design(". - age", schema, observations)
    assert_close(design.build_matrix(observations)[:, -500:], observations.state)
    with pytest.raises(FormulaError, match="too many terms"):
        build_design(".^2", schema, observations)


@pytest.mark.parametrize(
    "name",
    [
        *["class", "lambda", "µg", "C", "I", "Q", "np", "log", "t", "pi", "a.b", "np.log", ".", "1st", "TRUE"],
        *["and", "auto", "a`b", "a\\", "\\`", "x~y", "体重", "'"],
        "a b",
        "a\n",
        "",
    ],
)
def test_quote_round_trips_any_column_name(name):
    schema = replace(SCHEMA, states=(Variable(name), *SCHEMA.states[1:]))
    rhs = f"{quote_name(name)} + I({quote_name(name)}^2) + np.log(sleep)"
    assert split_formulas(format_formula(name, rhs, schema), schema)[name] == rhs
    assert split_formulas(format_formula(name, quote_name(name), schema), schema)[name] != "auto"
    assert_close(
        build_design(rhs, schema, BATCH).build_matrix(BATCH), build_matrix('Q("pain") + I(pain^2) + log(sleep)')
    )


def test_split_formulas_assigns_rhs_to_responses():
    def assign_to_all(rhs):
        return dict.fromkeys([*SCHEMA.state_names, "relief"], rhs)

    assert split_formulas("auto", SCHEMA) == assign_to_all("auto")
    assert split_formulas(" ~ pain*sex", SCHEMA) == assign_to_all("pain*sex")
    assert split_formulas("lead( `pain` ) ~ sex", SCHEMA) == assign_to_all("auto") | {"pain": "sex"}
    actual = split_formulas(["relief ~ care", "sex", "lead(dose) ~ auto"], SCHEMA)
    assert actual == assign_to_all("sex") | {"relief": "care", "dose": "auto"}
    assert (
        extract_right_side("~ sex")
        == extract_right_side("sex")
        == format_group_term(replace(SCHEMA, z=("sex",)))
        == "sex"
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("pain ~ sex", "lead(pain) ~ sex"),
        ("log(lead(pain)) ~ sex", "transformed"),
        ("lead(relief) ~ sex", "write relief ~ sex"),
        ("lead(pain) + lead(sleep) ~ sex", "separate formula"),
        ("lead(pian) ~ sex", "lead(pain)"),
        (["relief ~ sex", "relief ~ 1"], "Two formulas have relief"),
        (["~ sex", "auto"], "one-sided"),
        ("relief ~ sex ~ pain", "one ~"),
        ("relief ~ sx", "Did you mean sex?"),
        (None, "NoneType"),
        ([], "empty list"),
        ([3], "must be a string"),
    ],
)
def test_split_formulas_rejects_invalid_input(formula, message):
    with pytest.raises(FormulaError) as error:
        split_formulas(formula, SCHEMA)
    assert message in str(error.value)


def test_evaluate_rule_matches_pandas_and_handles_nan():
    text = "dose < 32 & smokes == 'yes' | grade > 'mid' & site != 'east' | sex == 'F' & week >= 5"
    expected = TABLE.eval("dose < 32 & smokes == 'yes' | grade > 1 & site != 'east' | sex == 'F' & week >= 5")
    actual = evaluate_rule(text, SCHEMA, BATCH)
    assert actual.dtype == bool and (actual == expected).all()
    assert list_rule_variables(text, SCHEMA) == ("dose", "smokes", "grade", "site", "sex", "week")
    new_batch = replace_states(pain=[np.nan, -1, 1, 1e9], sleep=[1, np.nan, 1, 1], smokes=[np.nan, 0.4, 0.6, 7])
    assert evaluate_rule("log(pain) > 9", SCHEMA, new_batch).tolist() == [False, False, False, True]
    assert evaluate_rule("smokes == 'no'", SCHEMA, new_batch, if_missing=True).tolist() == [True, True, False, False]
    assert evaluate_rule("FALSE", SCHEMA, new_batch).tolist() == [False] * 4


def test_evaluate_rule_compares_labels_not_codes():
    states = (*SCHEMA.states[:3], Variable("smokes", (False, True)), Variable("grade", (1, 8, 32), True))
    schema = replace(SCHEMA, states=states)
    new_batch = replace_states(grade=[0, 1, 2], smokes=[1, 0, 0])
    for text in ("grade == 1", "grade < 8", "2 * grade < 5", "grade %in% c(1)", "smokes", "smokes == TRUE"):
        assert evaluate_rule(text, schema, new_batch).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "text", ["dose", "dose + 1", "care == 'no'", "scale(dose) < 1", "dose = 8", "dose < '8'", None]
)
def test_evaluate_rule_rejects_invalid_conditions(text):
    with pytest.raises(FormulaError):
        evaluate_rule(text, SCHEMA, BATCH)


LEAVES = [*SCHEMA.state_names, "age", "site", "care", "sex", "race", "week", "pain", "sleep"]
LEAVES += [".", "0", "1", "2", "0.5", "1e300", "TRUE", "'F'", "'mid'", "nope"]
OPERATORS = ["+", "+", "+", "-", "*", "*", ":", "/", "^", "**", "==", "<", ">=", "&", "|", "%in%", "%%", "%/%"]
CALLS = (
    "I(#) C(#) factor(#) interaction(#,#) as.numeric(#) poly(#,2) poly(#,#,degree=3) poly(#,3,raw=TRUE) ns(#,3) ns(#,#)"
)
CALLS += " bend(#,3) normal(#) log(#) exp(#) sqrt(#) scale(#) pmin(#,#) ifelse(#>1,#,#) I(#==#) c(#) Q(#) (#) -# !#"
CALLS += " bs(#,df=4) bs(#,knots=[#],degree=1) cr(#,3) C(#,Sum) C(#,Treatment(#)) standardize(#) np.clip(#,#,#)"


def generate_formula(rng, depth):
    """Return a random formula, not necessarily valid, nested at most `depth` levels."""
    uniform_draw = rng.random()
    if depth == 0 or uniform_draw < 0.25:
        return rng.choice(LEAVES)
    pattern = f"# {rng.choice(OPERATORS)} #" if uniform_draw < 0.55 else rng.choice(CALLS.split())
    prefix, *segments = pattern.split("#")
    return prefix + "".join(generate_formula(rng, depth - 1) + segment for segment in segments)


def test_random_formulas_raise_or_give_finite_matrix(seed=0, iteration_count=2500):
    rng = np.random.default_rng(seed)
    training_batch = make_batch(40)
    extreme_batch = replace_states(
        training_batch, pain=[-1e308, 0, 1e308], sleep=[0, -5, 1e-320], ward=[-9, 0.5, 9], smokes=[-9, 0.5, 9]
    )
    valid_design_count = 0
    valid_rule_count = 0
    for _ in range(iteration_count):
        text = str(generate_formula(rng, 3))
        if rng.random() < 0.2:
            index = rng.integers(len(text))
            text = text[:index] + rng.choice(list("()`'\"\\,=~.[%\0\n²٣ e")) + text[index + rng.integers(2) :]
        with suppress(FormulaError):
            assert evaluate_rule(text, SCHEMA, extreme_batch).shape == (3,), text
            valid_rule_count += 1
        try:
            design = build_design(split_formulas(text, SCHEMA)["relief"], SCHEMA, training_batch)
        except FormulaError:
            continue
        valid_design_count += 1
        design.validate()
        assert np.isfinite(design.build_matrix(extreme_batch)).all(), text
        assert (design.build_matrix(extreme_batch).shape[1],) == np.shape(design.names), text
    assert valid_design_count > iteration_count / 10 and valid_rule_count > iteration_count / 200
