-- Extends the leases of running messages. See Renew in heartbeat.py.
local holders = require('holders')
local overrides = require('overrides')
local records = require('records')
local request = require('request')
local states = require('states')
local timers = require('timers')

local now, input = request.now, request.input

-- A full Redis lets a script write only if it begins by deleting. Leases must not lapse there.
redis.call('DEL', request.prefix .. 'nothing')

-- An outage of the store is not the holder's fault, and its actor still runs. Returns whether it has the
-- lock as if nothing had happened.
local function retake(claim, run)
  local had_room = holders.count(states.of(claim.key)) < overrides.limit(claim.key, claim.limit)
  holders.add(claim.key, run, claim.expire_after, {})
  states.of(claim.key).limit = claim.limit
  return had_room and holders.find(claim.key, run.token)
end

local lost = {}
for _, run in ipairs(input.runs) do
  for _, claim in ipairs(run.claims) do
    local is_lost = not holders.renew(claim.key, run.token) and claim.kind == 'lock'
    if is_lost and not (input.after_outage and retake(claim, run)) then
      lost[#lost + 1] = {run.token, claim.key}
    end
  end
  local waiter = run.is_taken and require('waiters').taken_with(run.token)
  if waiter then
    records.edit(waiter).lease.ends = now + request.lease
    -- The waiter's timer is not moved later. If its worker dies, it must be back in line before its lock passes on.
    timers.advance(records.needs_of(waiter).address, timers.WAITER .. waiter.name, waiter.lease.ends)
  elseif run.copy_origin then
    -- The store has lost the waiter. Its safety copy must not be sent on while the message runs here.
    redis.call('SET', request.prefix .. 'running:' .. run.copy_origin, 1, 'PX', request.lease)
  end
end
return request.answer({lost = request.list(lost)})
