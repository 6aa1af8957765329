-- Taking every claim of a message at once.
local function start()
  local result, receipts = {verdict = 'start', now = now}, {}
  for _, claim in ipairs(request.claims) do kinds[claim.kind].take(claim, receipts, result) end
  result.receipts = receipts
  return result
end

local function past_deadline()
  return request.deadline and now >= request.deadline
end

-- The common case ends here, before the code for lines is even set up.
if not (crowded or request.wait_for or past_deadline()) then
  local place, free = {ticket = NEVER, share = 1}, true
  for _, claim in ipairs(request.claims) do free = free and ready_at(claim, place) <= now end
  if free then return answer_once(start) end
end
