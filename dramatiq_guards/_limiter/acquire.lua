-- Takes quota for a caller, ahead of any waiting message. If it must wait and can, reserves its turn.
-- See Acquire in acquisition.py.
local claims = require('claims')
local rate = require('rate')
local request = require('request')
local states = require('states')

local input, now = request.input, request.now

-- How long a reservation outlasts the time at which its caller should be back.
local GRACE = 1000

local function ready_at(claim)
  local key, state, ahead = claim.key, states.of(claim.key), nil
  if state.has_callers then
    local callers = require('callers')
    if input.ticket then ahead = callers.reserved_before(claim, input.ticket) else ahead = callers.reserved(key) end
  end
  return claims.time_to_try(key, rate.room_at(claim, ahead))
end

local function take()
  local grant, run, has_new_state = {now = now}, {warm_up = not input.ticket and request.warm_up}, false
  for _, claim in ipairs(input.claims) do
    has_new_state = has_new_state or not states.of(claim.key).swept
    rate.take(claim, run, grant)
  end
  -- There may be no worker to sweep idle states, so whoever adds one removes a few.
  if has_new_state then require('sweep')(2 * #input.claims) end
  return {grant = grant}
end

-- A caller that waits long for one key must not hold up others on another. It comes back to reserve that one
-- when what starts there would still count at its turn.
local function reserve(times, turn)
  local ticket, back_at, needed = input.ticket or require('ranks').new_ticket(), turn, {}
  for index, claim in ipairs(input.claims) do
    local from = turn - rate.memory(claim)
    if times[index] >= from then needed[#needed + 1] = claim else back_at = math.min(back_at, from) end
    -- Nothing wakes a caller, and the response to a call that is on its way may make room.
    local state = states.of(claim.key)
    if state.observed then back_at = math.min(back_at, require('observed').news_at(state)) end
  end
  for _, claim in ipairs(needed) do require('callers').reserve(claim, ticket, back_at + GRACE) end
  return ticket, back_at - now
end

return request.once(function()
  local times, turn, key = {}, now, nil
  for index, claim in ipairs(input.claims) do
    if input.ticket then require('callers').withdraw(claim.key, input.ticket) end
    times[index] = ready_at(claim)
    if times[index] > turn then turn, key = times[index], claim.key end
  end
  if not key then return take() end
  local result = {key = key, wait = turn < request.NEVER and turn - now or nil}
  if turn - now > input.patience then return result, true end
  result.ticket, result.sleep = reserve(times, turn)
  return result
end)
