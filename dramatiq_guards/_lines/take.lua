-- Hands the best waiter that can start now to the thread that asks, with its claims taken.
-- Input:  token, addresses, priorities, has_free_thread
-- Reply:  taken, due_in; and the taken message
local reply = require('reply')
local taking = require('taking')

return taking.with_body(reply.once(function()
  local offer = taking.take()
  return offer, not offer.taken
end))
