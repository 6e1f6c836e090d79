settings:
  20 of 200: {data.forget_people: 20}
  50 of 200: {data.forget_people: 50}
  100 of 200: {data.forget_people: 100}
