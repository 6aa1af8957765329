-- `finish` and then `take`, so that a lock passes to its next waiter in one round trip.
-- Input:  that of `take`, and ending: that of `finish`
-- Reply:  that of `take`, and finished: that of `finish`
local finishing = require('finishing')
local reply = require('reply')
local request = require('request')
local taking = require('taking')

return taking.with_body(reply.once(function()
  local finished = finishing.finish(request.input.ending)
  local offer = taking.take()
  offer.finished = next(finished) and finished
  return offer
end))
