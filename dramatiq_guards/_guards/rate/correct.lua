-- Changes what a running message was charged.
-- Input:  changes, each with key, rule, receipt, refund and charge
local lines = require('lines')
local rate = require('rate')
local reply = require('reply')
local request = require('request')

return reply.once(function()
  for _, change in ipairs(request.input.changes) do
    if change.refund > 0 then rate.refund(change.key, change.rule, change.refund, change.receipt) end
    if change.charge > 0 then rate.charge(change.key, change.rule, change.charge) end
    if change.refund > change.charge then lines.wake(change.key) end
  end
  return {}
end)
