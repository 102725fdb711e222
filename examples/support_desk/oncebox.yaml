# The functions are the kinds. This file adds the policy that is not the programmer's to choose.
include: [desk]
kinds:
  refund:
    similar: {same: [charge, cents], within: 7d, then: review}
