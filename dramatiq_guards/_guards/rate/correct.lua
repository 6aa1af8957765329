-- What a message or a caller tells the store about its quotas, once it has asked for them.
-- See Correct in charges.py.
local lines = require('lines')
local rate = require('rate')
local request = require('request')
local states = require('states')

local input = request.input

return request.once(function()
  local has_more_room = {}
  for _, change in ipairs(input.changes or {}) do
    local key, extra = change.key, change.charge - change.refund
    if change.refund > 0 then rate.refund(key, change.rule, change.refund, change.receipt) end
    if change.charge > 0 then rate.charge(key, change.rule, change.charge) end
    if states.of(key).observed then require('observed').correct(states.edit(key), change, extra) end
    if extra < 0 then has_more_room[key] = true end
  end
  for _, reading in ipairs(input.readings or {}) do
    if require('observed').read(reading, input.started) then has_more_room[reading.key] = true end
  end
  for _, key in ipairs(input.withdrawn or {}) do
    require('callers').withdraw(key, input.ticket)
    has_more_room[key] = true
  end
  for _, key in ipairs(input.paused or {}) do require('pauses').pause(key, request.now + input.pause_for) end
  for key in pairs(has_more_room) do lines.wake(key) end
  return {}, not input.changes
end)
