-- Notes what became of a unique key's message whose delivery ended short of success.
-- Input:  key, id, send, and if it will come back, back_in or waiter: the id under which it waits
local holders = require('holders')
local reply = require('reply')
local request = require('request')
local sends = require('sends')
local states = require('states')

local input = request.input

return reply.once(function()
  if not states.of(input.key).sends then return {}, true end
  local record, has_ended = sends.edit(input.key), not (input.back_in or input.waiter)
  local run = record.run
  -- Its next attempt may have begun already.
  if run and run.id == input.id and not holders.find(input.key, run.token) then
    run.back_by, run.waiter = request.now + (input.back_in or 0) + request.lease, input.waiter
    if has_ended then record.run = nil end
  end
  if has_ended and input.send then
    sends.close(record, input.send.era, 1)
    if record.newest and record.newest.number == input.send.number then record.pending = nil end
  end
  sends.keep(input.key)
  return {}
end)
