-- `acknowledge` and then `take`, in one round trip.
-- Input:  that of `take`, and done: that of `acknowledge`
-- Reply:  that of `take`
local acknowledging = require('acknowledging')
local reply = require('reply')
local request = require('request')
local taking = require('taking')

return taking.with_body(reply.once(function()
  acknowledging.acknowledge(request.input.done)
  local offer = taking.take()
  return offer, not offer.taken
end))
