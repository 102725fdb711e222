// A stand-in for the model, so that the examples need no key. It is never shown the order's id.

export const order = { id: "ORD-2041", customerId: "CUST-118", text: "Two chairs, 1,780 pesos." };

export function chooseCall(_text: string) {
  return { name: "charge_customer", arguments: { amount: 1780, currency: "MXN" } };
}
