"""Clusters, weights and notes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfstat import CfstatWarning, DataError, Panel, read_panel
from cfstat.data import encode_panel
from tests.tables import simulate_linear_table

DF = simulate_linear_table(60).assign(site=lambda df: "s" + (df.id % 12 + 10).astype(str), w=lambda df: 1.0 + df.id % 3)
SURVEY = {"cluster": "site", "weights": "w"}


def test_clusters_and_weights_are_encoded_per_person():
    panel = Panel(DF.assign(w=DF.w * 1000).sample(frac=1, random_state=0), **SURVEY)
    assert_array_equal(panel.rows.cluster, panel.rows.ids % 12)
    assert_allclose(panel.rows.weights, (1 + panel.rows.ids % 3) / 2)
    assert "site (12 clusters)" in panel.summary()
    assert "w (as precise as 51 people" in panel.summary()
    for part in panel.split():
        assert part.rows.weights.mean() == pytest.approx(1)
        assert np.bincount(part.rows.cluster).all()
    assert Panel(DF, cluster="id").rows.cluster is None
    assert Panel(DF, cluster="site", covariates="site").rows.cluster.max() == 11


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"w": DF.w.mask(DF.id == 7, invalid_weight)}, "not positive: id 7")
            for invalid_weight in (0, -1, np.inf, np.nan)
        ),
        ({"w": DF.w + DF.t}, "changes within a person"),
        ({"site": DF.site.mask(DF.id == 7)}, "is blank: id 7"),
        ({"site": DF.t}, "changes within a person"),
        ({"site": DF.id % 9}, "has 9 clusters, and intervals need at least 10"),
    ],
)
def test_invalid_clusters_and_weights_are_rejected(change, message):
    with pytest.raises(DataError, match=message):
        Panel(DF.assign(**change), **SURVEY)


def test_encode_uses_clusters_and_weights_of_new_table():
    fitted_schema = Panel(DF, **SURVEY).schema
    two_clusters = encode_panel(DF[DF.id % 12 < 2], fitted_schema).rows
    assert set(two_clusters.cluster) == {0, 1}
    assert two_clusters.weights.mean() == pytest.approx(1)
    assert encode_panel(DF.drop(columns=["site", "w"]), fitted_schema).rows.cluster is None
    assert encode_panel(Panel(DF), fitted_schema).rows.weights is None
    renamed_panel = Panel(DF.rename(columns={"id": "who", "site": "school"}), id="who", cluster="school")
    for schema in (fitted_schema, Panel(DF).schema):
        encoded = encode_panel(renamed_panel, schema)
        assert_array_equal(encoded.rows.cluster, renamed_panel.rows.cluster)
        assert (encoded.schema.cluster, encoded.schema.weights) == ("school", None)


def test_read_panel_reads_clusters(tmp_path):
    DF.to_csv(tmp_path / "sites.csv", index=False)
    assert_array_equal(read_panel(tmp_path / "sites.csv", **SURVEY).rows.cluster, Panel(DF, **SURVEY).rows.cluster)


def test_notes_contain_warnings_without_ids():
    df = DF.assign(id=DF.id + 7000, z=DF.z.mask(DF.id < 3, 2), state=DF.state.mask(DF.index == 40, 1234.5))
    with pytest.warns(CfstatWarning) as caught:
        panel = Panel(df)
    assert len(caught) == len(panel.notes) == 2
    assert str(df.id[40]) in str(caught[0].message)
    assert not any(private_text in panel.summary() for private_text in (str(df.id[40]), "1234"))
    assert all(note in panel.summary() for note in panel.notes)
    assert panel.merge_levels({2: 1}).notes == panel.notes[:1]
    assert panel.split()[0].notes[0] == panel.notes[0]
    renamed = Panel(pd.DataFrame(DF).rename(columns={"t": "week"}), t="week").schema
    assert encode_panel(panel.merge_levels({2: 1}), renamed).notes == panel.notes[:1]
