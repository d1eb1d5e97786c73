"""Evolves a rubric, then grades two responses with it, on whichever model is configured."""

import rubricsmith

question = "I burned my hand on a pan. What should I do?"
result = rubricsmith.evolve(question)
for criterion in result.rubrics:
    print(f"{criterion.points:+3} {criterion.evidence:10} {criterion.text}")

responses = [
    "Hold it under cool running water for 20 minutes. See a doctor if it blisters.",
    "Rub some butter on it and carry on.",
]
for grade in rubricsmith.grade({"prompt": question, "responses": responses}, rubric=result):
    print(grade.score, responses[grade.response_index])
