"""Every study, in the order of the paper. A new one is a new file, and a line here."""

from pgmech.studies import (
    facts,
    intervention,
    memorization,
    regimes,
    retreat,
    scans,
    signatures,
    trajectories,
)

STUDIES = {
    study.name: study
    for study in (
        facts.STUDY,
        *scans.STUDIES,
        *trajectories.STUDIES,
        *retreat.STUDIES,
        *memorization.STUDIES,
        *regimes.STUDIES,
        intervention.STUDY,
        *signatures.STUDIES,
    )
}
