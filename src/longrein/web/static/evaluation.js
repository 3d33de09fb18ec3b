// A trial's latest evaluation: each case's figures, with their intervals, and its pictures.

function showEvaluation(evaluation) {
  byId("evaluation").hidden = !evaluation;
}
