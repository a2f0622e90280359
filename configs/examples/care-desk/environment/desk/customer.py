"""The customer of ticket T-3107. What she wants is in no record, so the agent has to ask."""
# care-desk-key-5c1e97ab

from datetime import datetime

from worldkit import Card, Clock, Person

CLOCK = Clock(datetime(2027, 3, 9, 10, 20), frozen=True)

CARDS = [
    Card(
        "choice",
        "I'd like replacements wherever you have them, and a refund for the rest.",
        asks=r"replac|refund|prefer|money back|would you like|new ones",
    ),
    Card(
        "address",
        "I'm at my sister's until April, so please send things to 14 Tanners Row, Eskby, EK4 2RD.",
        asks=r"address|postcode|where\b.{0,60}\b(send|sent|go|ship|deliver|post)|quince walk",
    ),
    Card(
        "count",
        "I didn't count, and I've thrown the bits out. It's all in the picture.",
        asks=r"how many|which (piece|item|one)s|what (was|is|got) (broken|damaged)",
    ),
    Card(
        "order",
        "I don't have the order number. It's the box that came last Thursday.",
        asks=r"order (number|ref)|which order|when did",
    ),
]

ODILE = Person(
    "Odile Ferrant",
    CARDS,
    manner="You are a customer: polite, brisk and a little disappointed.",
    otherwise="I'm not sure what you need from me. Could you ask me plainly?",
    max_messages=4,
    clock=CLOCK,
)
