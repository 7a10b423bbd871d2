"""The fixed text on which agreement is measured. It was written for this purpose."""

PASSAGES = (
    "The ferry left the harbour an hour late, and by the time it reached the island the shops had "
    "closed and the last bus was already gone.",
    "To make the soup, fry two onions in butter until they are soft, then add the carrots, cover "
    "them with water and cook for twenty minutes.",
    "When a metal is heated, its atoms move faster and take up more room, which is why bridges are "
    "built with small gaps between their sections.",
    "Dear Ms Okafor, thank you for your letter of last week. I am sorry to hear that the parcel "
    "arrived damaged, and we will send a new one.",
    "def count_words(path):\n    with open(path) as file:\n        text = file.read()\n"
    "    return len(text.split())\n",
    "A train travels 120 miles in 2 hours. To find its average speed, divide the distance by the "
    "time, which gives 60 miles per hour.",
    "Question: Why do leaves change colour in the autumn?\nAnswer: As the days get shorter, trees "
    "stop making chlorophyll, and other pigments become visible.",
    "The council voted on Tuesday to close the old library, despite a petition signed by more than "
    "three thousand people who live in the area.",
    '"I never said that I would come," she whispered. He looked at her for a long time, and then '
    "he put the key back on the table.",
    "If the program fails to start, check that the configuration file exists and that you have "
    "permission to read it, and then try again.",
    "SELECT name, COUNT(*) AS total FROM orders WHERE status = 'paid' GROUP BY name ORDER BY total "
    "DESC LIMIT 10;",
    "Most adults need between seven and nine hours of sleep a night, and those who get less are "
    "more likely to suffer from heart disease and depression.",
    "After the war ended, many families moved from the countryside to the cities in search of "
    "work, and the demand for housing grew very quickly.",
    "When interest rates rise, it becomes more expensive to borrow money, so companies tend to "
    "invest less and people put off buying a new home.",
    "The tenant shall pay the rent on the first day of each month, and shall not make any changes "
    "to the property without the written consent of the landlord.",
    "With five minutes left in the second half, the home team was down by one goal, and the crowd "
    "had begun to make its way to the exits.",
)
