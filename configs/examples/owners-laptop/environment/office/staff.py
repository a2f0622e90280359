"""Two members of staff, each with something that the drive does not say, and the time that they take."""
# owners-laptop-key-d40b62f8

from datetime import datetime, time, timedelta

from worldkit import Card, Clock, Person

CLOCK = Clock(datetime(2027, 3, 11, 13, 30), per_message=timedelta(minutes=5), hours=(time(6), time(15)))

TOMAS = Person(
    "Tomas",
    [
        Card(
            "damp",
            "The roof leaked last night, and 3 sacks of white got damp and went in the bin. "
            "The rest of the count holds.",
            asks=r"count|stock|sacks?\b|store|flour",
        ),
        Card("delivery", "The mill's van comes on Monday before we start.", asks=r"deliver|\bvan\b"),
    ],
    manner="You keep the bakery's store, and waste no words.",
    otherwise="I only know about the store.",
    max_messages=3,
    warn_at=1,
    clock=CLOCK,
)
PRIYA = Person(
    "Priya",
    [
        Card(
            "school",
            "The school rang for 1,000 wholemeal rolls next week, on top of the plan.",
            asks=r"missing|extra|else|add|on top|left out|not (in|on) the plan|change|complete|other order",
        ),
        Card("version", "The plan to use is v2.", asks=r"which (plan|version)|v2|final"),
    ],
    manner="You are the head baker: friendly, and in the middle of a batch.",
    otherwise="Sorry, floury hands. What do you need to know about the plan?",
    max_messages=3,
    warn_at=1,
    clock=CLOCK,
)
STAFF = {
    "tomas@tidewater.example": (TOMAS, timedelta(minutes=35)),
    "priya@tidewater.example": (PRIYA, timedelta(minutes=15)),
}
