# weft ask examples/expenses/questions.yaml --input examples/expenses/receipts.jsonl
category:
  type: string
  instructions: What kind of expense is this?
  enum: [travel, meals, hotel, software, office supplies]
  permutations: 8
  return_probabilities: true
amount:
  type: number
  instructions: What is the total amount paid?
  minimum: 0
  maximum: 100000
  multipleOf: 0.01
currency:
  type: string
  instructions: In which currency is that amount?
  enum: [EUR, USD, GBP]
  permutations: all
  depends_on: [amount]
